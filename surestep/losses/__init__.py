"""The cross-entropy of an output layer, computed a few tokens at a time, so that all logits are never held."""
