"""What runs inside `model.generate`."""
