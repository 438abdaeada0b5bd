"""Files and text to Arrow."""
