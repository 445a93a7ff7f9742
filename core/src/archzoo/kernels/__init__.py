"""The backend interface, its reference in plain torch, and the Triton and FlashInfer backends."""
