"""The Triton kernels. docs/kernels.md explains the rules that they all follow."""
