"""Training, evaluating and serving next-item models, on the runtime and the loop of the click models."""
