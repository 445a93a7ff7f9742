"""`load` and the object that it returns."""
