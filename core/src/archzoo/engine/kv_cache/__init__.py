"""The paged KV cache, the prefix cache, and the slots for recurrent state."""
