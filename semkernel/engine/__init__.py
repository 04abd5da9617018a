"""Asks a model questions about records: prompts, batches, pooling and notes."""
