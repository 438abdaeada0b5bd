"""Interaction logs: from raw rows to each user's timeline, to windows, to batches."""
