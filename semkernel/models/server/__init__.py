"""A model behind an inference server."""
