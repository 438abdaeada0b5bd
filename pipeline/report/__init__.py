"""What the user reads: terminal output and `report.html`."""
