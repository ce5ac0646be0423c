"""The formats in which a shipped matrix is stored. Its rows lie along the last dimension."""

from typing import Literal, get_args

import numpy as np
import torch

Format = Literal["float32", "bfloat16", "int8"]
FORMATS: tuple[Format, ...] = get_args(Format)
LEVELS = 127  # of int8, on each side of 0


def bfloat16_bits(matrix: np.ndarray) -> np.ndarray:
    """The upper halves of float32 numbers, rounded to nearest, as uint16."""
    return torch.tensor(matrix, device="cpu").bfloat16().view(torch.uint16).numpy()


def quantised(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The int8 codes, and for each row the float32 scale that multiplies them."""
    scales = np.abs(matrix).max(-1) / np.float32(LEVELS)
    codes = np.rint(matrix / np.where(scales > 0, scales, 1)[..., None])
    return codes.clip(-LEVELS, LEVELS).astype(np.int8), scales


def rounded(matrix: np.ndarray, format: Format) -> np.ndarray:
    """The float32 numbers that the format holds. Storing them gives the same bits or codes."""
    if format == "bfloat16":
        return (bfloat16_bits(matrix).astype(np.uint32) << 16).view(np.float32)
    if format == "int8":
        codes, scales = quantised(matrix)
        return codes * scales[..., None]
    return matrix
