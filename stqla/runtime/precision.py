"""Which dtypes a call accepts, and which it then computes in."""

from collections.abc import Collection

import torch

from stqla.ir.cell import Cell
from stqla.runtime.reference import state_dtype
from stqla.schedule.signature import Port, Role, Signature
from stqla.step.lower import Precision
from stqla.targets.binder import DTYPES, FLOATS, Arguments, Layout, check

NAMES = {dtype: name for name, dtype in DTYPES.items()}
_NARROW = (torch.float32, torch.bfloat16, torch.float16)


def uniform_precision(cell: Cell, dtype: torch.dtype) -> Precision:
    """The precision of a call whose inputs and parameters all have one dtype."""
    real, name = NAMES[state_dtype(dtype)], NAMES[dtype]
    narrow = [] if name == real else [(each, name) for each in (*cell.inputs, *cell.params)]
    return Precision(real, name, name, tuple(narrow))


def checked_precision(
    cell: Cell,
    signature: Signature,
    tensors: Arguments,
    layout: Layout,
    autocast: torch.dtype | None,
    layer: str,
) -> Precision:
    """The precision of a call. Raises unless the tensors fit the signature, whose own
    floating-point dtypes do not matter."""
    x = tensors[0]
    real, output = state_dtype(x.dtype), autocast or x.dtype
    # Arithmetic in float32 would round a float64 input, which only autocast is meant to do.
    inputs = FLOATS if autocast or real is torch.float64 else _NARROW
    family = (real,) if real is torch.float64 else _NARROW
    given = [getattr(each, "dtype", None) for each in tensors[: len(cell.inputs)]]
    weights = family if autocast else [dtype for dtype in family if dtype in given]
    matrices = {name for name, p in cell.params.items() if p.learned and p.source is not None}

    def accepted(port: Port) -> Collection[torch.dtype]:
        if port.role is Role.WEIGHT:
            return weights if port.name in matrices else (*weights, real)
        if port.role is Role.STATE:
            return real, output
        return inputs if DTYPES[port.dtype].is_floating_point else (DTYPES[port.dtype],)

    check(signature, tensors, layout, accepted, layer)
    ports = zip(signature.reads, tensors, strict=True)
    dtypes = {port.name: t.dtype for port, t in ports if port.role is Role.WEIGHT}
    of_matrices = (dtype for name, dtype in dtypes.items() if name in matrices)
    product = autocast or next(of_matrices, x.dtype)
    dtypes.update(zip(cell.inputs, given, strict=True))
    narrow = [(name, NAMES[d]) for name, d in dtypes.items() if d in family and d is not real]
    return Precision(NAMES[real], NAMES[product], NAMES[output], tuple(narrow))
