"""The default selector: its core, its schedule, and a file for each correction."""
