"""Compiled cells as PyTorch modules."""

from stqla.nn.convert import from_torch
from stqla.nn.imported import from_onnx
from stqla.nn.module import Recurrent, compile
from stqla.nn.stored import unpickle

__all__ = ["Recurrent", "compile", "from_onnx", "from_torch", "unpickle"]
