"""Processes, ranks and sharding."""
