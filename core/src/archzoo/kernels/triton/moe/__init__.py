"""MoE routing and the grouped GEMM."""
