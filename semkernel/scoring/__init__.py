"""From logits to probabilities for labels that are given as words."""
