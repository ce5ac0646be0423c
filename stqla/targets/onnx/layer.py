"""The graph of one call of a layer. It takes and gives the tensors of the layer's signature."""

from collections.abc import Sequence
from math import prod

import numpy as np

from stqla.schedule.signature import Role, Signature
from stqla.step.entries import places
from stqla.step.program import Program
from stqla.step.value import DType, Value, count
from stqla.targets.onnx.graph import Body, Wire
from stqla.targets.onnx.operations import ProgramSpeller
from stqla.targets.onnx.products import merge_products
from stqla.targets.onnx.speller import Speller, sizes_of
from stqla.targets.onnx.steps import StepRange, stages

_LEADS = {Role.SEQUENCE: 2, Role.WEIGHT: 0}  # The other tensors have only a batch.
_BEFORE_THE_FIRST = -(2**63) + 1  # the end of a slice that runs backwards through step 0


def layer_graph(
    program: Program,
    signature: Signature,
    dtypes: Sequence[DType],
    reverse: bool,
    one_step: bool,
    opset: int,
) -> Body:
    """The program includes the work on static inputs, and has no masks for padding. If the
    signature has lengths, this stops each row's states and zeroes its outputs, which is enough
    where there is no gradient to protect."""
    if one_step:
        loops = {value: 0 for value in program.values if value.varies}
    else:
        groups = [group for group, looped in stages(program, program.values) if looped]
        loops = {value: number for number, group in enumerate(groups) for value in group}
    program = merge_products(program, loops)

    m = ProgramSpeller(program, opset)
    ports = zip(signature.reads, dtypes, strict=True)
    given = [(port, m.input(dtype, _LEADS.get(port.role, 1))) for port, dtype in ports]
    time, batch = m.extents(given[0][1])
    lengths = next((m.clamp(x, 0, time) for port, x in given if port.role is Role.LENGTHS), None)
    given = [(port, x) for port, x in given if port.role is not Role.LENGTHS]

    def in_order(sequence: Wire) -> Wire:
        """Reverses each row within its length, if the steps run in reverse."""
        if not reverse or sequence.lead < 2:
            return sequence
        if lengths is None:
            return m.op("Slice", sequence, [-1], [_BEFORE_THE_FIRST], [0], [-1])
        return m.op("ReverseSequence", sequence, lengths, time_axis=0, batch_axis=1)

    known: dict[Value, Wire] = {}
    held: dict[Value, Wire] = {}
    for value, (port, x) in zip((*program.inputs, *program.parameters), given, strict=False):
        x = x if x.dtype == "bool" else m.cast(x, program.real)
        known[value] = in_order(m.reshaped(x, port.shape, sizes_of(value.axes)))
    entries = [*zip(program.entries.values(), given[len(known) :], strict=True)]
    for pasts, (port, x) in entries:
        parts = _taken_apart(m, m.cast(x, program.real), port.shape, pasts)
        held.update(zip(pasts, parts, strict=True))

    steps = StepRange(m, time, batch, lengths, known, held)
    if one_step:
        steps.run_one_step()
    else:
        steps.run(program.values)

    results = []
    for value, port in zip(program.outputs.values(), signature.writes, strict=False):
        y = in_order(m.reshaped(steps.sequence(value), sizes_of(value.axes), port.shape))
        if lengths is not None:
            counts = m.op("Unsqueeze", m.op("Range", 0, m.scalar(time), 1), [1, 2])
            y = m.where(m.lt(counts, m.op("Unsqueeze", lengths, [1])), y, 0)
        results.append(m.cast(y, port.dtype))
    for pasts, (port, _) in entries:
        results.append(_put_together(m, [held[past] for past in pasts], port.shape, pasts))
    return m.finished(results)


def _taken_apart(m: Speller, entry: Wire, shape: Sequence[int], pasts: list[Value]) -> list[Wire]:
    """Each state as (length, batch, *axes), from its name's (batch, *shape)."""
    if any(past.label.part for past in pasts):
        flat = m.reshaped(entry, shape, [prod(shape)])
        parts = [m.op("Gather", flat, at, axis=1) for at in places(pasts, np.arange)]
    elif pasts[0].label.lag == 1:
        return [m.op("Unsqueeze", entry, [0], lead=2)]
    else:
        parts = m.ops(len(pasts), "Split", entry, [past.label.length for past in pasts], axis=1)
    return [_swapped(m, part, past, lead=2) for part, past in zip(parts, pasts, strict=True)]


def _put_together(m: Speller, held: list[Wire], shape: Sequence[int], pasts: list[Value]) -> Wire:
    """Undoes `_taken_apart`."""
    if not any(past.label.part for past in pasts):
        if pasts[0].label.lag == 1:
            return m.op("Gather", held[0], 0, lead=1)
        return _swapped(m, m.op("Concat", *held, axis=0), pasts[0], lead=1)
    flat = [
        m.op("Reshape", _swapped(m, each, past, lead=1), [-1, past.label.length * count(past.axes)])
        for each, past in zip(held, pasts, strict=True)
    ]
    order = np.concatenate([at.ravel() for at in places(pasts, np.arange)]).argsort()
    return m.op("Gather", m.op("Concat", *flat, axis=1), order.reshape(shape), axis=1)


def _swapped(m: Speller, state: Wire, past: Value, lead: int) -> Wire:
    """Exchanges a state's steps and its batch."""
    return m.op("Transpose", state, perm=[1, 0, *range(2, 2 + len(past.axes))], lead=lead)
