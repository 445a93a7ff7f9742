"""Triton kernels. Each waits for all earlier ones before it loads anything but weights."""
