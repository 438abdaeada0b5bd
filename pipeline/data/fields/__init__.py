"""Inferring, fitting, encoding and profiling fields."""
