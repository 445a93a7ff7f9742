"""The paged KV cache, the prefix cache and recurrent state."""
