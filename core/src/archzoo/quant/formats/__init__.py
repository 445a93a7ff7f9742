"""How each quantisation tool stores its checkpoints."""
