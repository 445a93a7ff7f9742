"""One backend interface: plain torch defines it, Triton and FlashInfer make it fast."""
