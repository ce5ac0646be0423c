"""Dense loops as Triton kernels, in which products and gates are fused."""
