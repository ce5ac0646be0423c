"""A PyTorch module that stands alone, as readable source."""
