"""From a language model's logits to probabilities for labels that are given as words."""
