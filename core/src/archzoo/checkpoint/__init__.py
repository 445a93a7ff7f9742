"""Finding a checkpoint's files, reading its tensors and accounting for every one of them."""
