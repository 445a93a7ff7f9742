"""Running a reference: transformers' class, a twin, plain torch or a checkpoint's own code."""
