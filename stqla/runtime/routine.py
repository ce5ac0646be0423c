"""A routine: one layer's program under one choice of options, with all that a call needs to know.

A routine is named by a string that holds the cell's text, so an exported graph or a pickle carries
its own source and any process can rebuild the routine from it.
"""

import json
import zlib
from collections.abc import Sequence
from fractions import Fraction
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stqla.catalog import read
from stqla.graphs import reachable
from stqla.ir.cell import Binding, Cell
from stqla.runtime.engine import Engine
from stqla.runtime.reference import compute, shape_of, state_dtype
from stqla.step.lower import Options, lower
from stqla.step.program import Value

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
Shape = tuple[int, ...]

# Each step of a delay is a state, and kernels grow with their states. Beyond MOST_STATES the
# reference runs, and keeps states only for delays of up to SHORT_DELAY steps.
MOST_STATES, SHORT_DELAY = 256, 8

_read = lru_cache(maxsize=16)(read)  # a module asks for several routines of one cell


class Recipe:
    """Computes values that come from parameters alone, under ordinary autograd."""

    def __init__(self, results: Sequence[Value]) -> None:
        self.results = list(results)
        needed = sorted(reachable(results, lambda value: value.args))
        self.leaves = [value for value in needed if value.op in ("param", "matrix")]
        self.steps = [value for value in needed if value.op not in ("param", "matrix")]
        self.names = [v.data if v.op == "param" else v.data.name for v in self.leaves]
        symmetric = any(value.op == "matrix" and value.data.symmetric for value in self.leaves)
        self.stored = self.leaves == self.results and not symmetric  # there is nothing to compute

    def __call__(
        self, parameters: Sequence[Tensor], dtype: torch.dtype, device: torch.device
    ) -> list[Tensor]:
        """`parameters` are those in `names`, and `dtype` is the input's."""
        wide, known = state_dtype(dtype), {}
        for value, tensor in zip(self.leaves, parameters, strict=True):
            if value.op == "matrix" and value.data.symmetric:
                tensor = (tensor + tensor.mT) / 2
            wanted = dtype if value.op == "matrix" else wide
            known[value.id] = tensor if tensor.dtype is wanted else tensor.to(wanted)
        for value in self.steps:
            known[value.id] = compute(value, known, wide, device)
        return [known[value.id] for value in self.results]


class Routine:
    def __init__(self, key: str, cell: Cell, binding: Binding, options: Options) -> None:
        self.key = key
        lowered = lower(cell, binding, options, SHORT_DELAY)
        self.has_kernels = sum(past.data[1] for past in lowered.oldest.values()) <= MOST_STATES
        if self.has_kernels and lowered.taps:
            lowered = lower(cell, binding, options)
        self.lowered = lowered
        self.program = program = lowered.program
        self.engine = Engine(program)
        self.input_widths = [program.m.count(value.axes) for value in program.inputs]
        self.output_widths = [program.m.count(value.axes) for value in program.outputs]
        self.state_shapes = [shape_of(past) for past in program.states]
        self.weight_shapes = [
            cell.params[v.data.name].shape(binding.sizes) if v.op == "matrix" else shape_of(v)
            for v in program.weights
        ]
        self.weights, self.rates = Recipe(program.weights), Recipe(list(lowered.masks.values()))
        # A state that starts from zero needs no tensor.
        inits = lowered.inits.items()
        self.inits = {name: Recipe([v]) for name, v in inits if v.op != "number" or v.data != 0}
        program.groups  # noqa: B018  It is cached now, as torch.compile cannot trace the search.

    def __reduce__(self) -> tuple[Any, ...]:
        return routine_named, (self.key,)

    def split(self, tensors: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        """The inputs, the weights and the states, from one list of them all."""
        first = len(self.input_widths)
        second = first + len(self.weight_shapes)
        return tensors[:first], tensors[first:second], tensors[second:]

    def results(self, x: Tensor) -> list[tuple[Shape, torch.dtype]]:
        """The shapes and dtypes of the outputs and final states, for the first input `x`."""
        time, batch, _ = x.shape
        outputs = [((time, batch, width), x.dtype) for width in self.output_widths]
        return outputs + [((batch, *shape), state_dtype(x.dtype)) for shape in self.state_shapes]

    def check(self, tensors: Sequence[Tensor | None]) -> None:
        """Raises unless `tensors` are the program's inputs, weights and states."""
        x = tensors[0] if tensors else None
        if x is None or x.dim() != 3 or x.dtype not in FLOATS:
            raise ValueError("expected a floating-point input of shape (time, batch, features)")
        time, batch, _ = x.shape
        wanted: list[tuple[str, Shape, torch.dtype]]
        wanted = [("an input", (time, batch, width), x.dtype) for width in self.input_widths]
        for value, shape in zip(self.program.weights, self.weight_shapes, strict=True):
            dtype = x.dtype if value.op == "matrix" else state_dtype(x.dtype)
            wanted.append(("a weight", shape, dtype))
        wanted += [("a state", *kind) for kind in self.results(x)[len(self.output_widths) :]]
        if len(tensors) != len(wanted):
            raise ValueError(f"expected {len(wanted)} tensors, but got {len(tensors)}")
        for tensor, (what, shape, dtype) in zip(tensors, wanted, strict=True):
            if tensor is not None:
                expect(tensor, what, shape, (dtype,), x.device)


def expect(
    tensor: object, what: str, shape: Shape, dtypes: Sequence[torch.dtype], device: torch.device
) -> Tensor:
    """`tensor`, which must be dense, of this shape, in one of `dtypes` and on this device."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected {what} to be a tensor, but got {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ValueError(f"expected {what} to be a dense tensor, not a sparse or nested one")
    if tensor.shape != shape:
        raise ValueError(f"expected {what} to have shape {shape}, but got {tuple(tensor.shape)}")
    if tensor.dtype not in dtypes:
        names = " or ".join(dict.fromkeys(map(str, dtypes)))
        raise ValueError(f"expected {what} to have dtype {names}, but got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"expected {what} to be on {device}, but got {tensor.device}")
    return tensor


def routine_for(cell: Cell, binding: Binding, options: Options) -> Routine:
    """The routine of one layer. Layers that compute the same thing share it, and its kernels."""
    nodes = cell.reads
    used = {node.name for node in nodes if node.op == "const"}
    used |= {node.steps for node in nodes if node.op == "delay"}
    consts = {
        name: str(n) if isinstance(n, Fraction) else n
        for name, n in binding.consts.items()
        if name in used
    }
    options = options._replace(training=options.training and any(n.op == "dropout" for n in nodes))
    fields = {"name": cell.name, "text": cell.text, "sizes": binding.sizes, "consts": consts}
    return routine_named(json.dumps(fields | {"options": options._asdict(), "build": _build()}))


@cache
def _build() -> int:
    """Differs when the size of the saved bytes may, which PyTorch's compile cache cannot know."""
    here = Path(__file__).parent
    files = sorted(here.parent.rglob("*.py"))
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


@lru_cache(maxsize=1024)
def routine_named(key: str) -> Routine:
    try:
        fields = json.loads(key)
        consts = {k: Fraction(n) if isinstance(n, str) else n for k, n in fields["consts"].items()}
        cell, options = _read(fields["text"], fields["name"]), Options(**fields["options"])
        return Routine(key, cell, Binding(fields["sizes"], consts), options)
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"this string does not name a compiled cell: {key[:80]!r}") from error
