"""Tensor parallelism: how layers and streams are sharded."""
