"""Metrics, the verdict, and confirming a cut."""
