"""Click models, written as if for one device. Each maps pooled embeddings to logits."""
