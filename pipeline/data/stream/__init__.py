"""Encoded files, and batches from them."""
