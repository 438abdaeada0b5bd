"""Every selector but the default."""
