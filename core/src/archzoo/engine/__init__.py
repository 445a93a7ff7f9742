"""Running requests: the scheduler, the paged cache, CUDA graphs and sampling."""
