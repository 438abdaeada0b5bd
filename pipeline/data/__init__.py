"""From the files that users hold to streamed `KeyedJaggedTensor` batches."""
