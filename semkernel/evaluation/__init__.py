"""Comparing methods on texts with answers."""
