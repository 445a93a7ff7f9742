"""The engine: scheduler, KV cache, runner and sampler. docs/design.md follows a request through."""
