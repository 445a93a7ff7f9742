"""Every operation in plain torch: the definition that other backends must match."""
