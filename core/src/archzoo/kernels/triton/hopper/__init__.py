"""Warp-specialised kernels for sm_90, in Triton's Gluon dialect. Each has a portable equivalent."""
