"""`load` and the model object."""
