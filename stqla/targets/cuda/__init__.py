"""Kernels for NVIDIA GPUs, through NVRTC."""
