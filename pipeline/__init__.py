"""Data, runtime, training and one module per command."""
