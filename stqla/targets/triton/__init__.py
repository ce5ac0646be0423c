"""Chunk programs on tensor cores: as Triton kernels, or else as PyTorch's batched products."""
