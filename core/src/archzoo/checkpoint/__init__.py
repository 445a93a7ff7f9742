"""A checkpoint's files, on disk or on the Hugging Face Hub. Nothing here knows a model."""
