"""Use a trained model: from Python, in batch, or exported."""
