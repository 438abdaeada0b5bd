"""Next-item models, written as if for one device. Each maps a history of item embeddings to a query."""
