"""From stored tensors to a model's parameters."""
