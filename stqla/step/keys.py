"""Gives each linear memory what chunks need: one key axis, and reads that sum along it alone."""

from contextlib import suppress
from dataclasses import replace

from stqla.analysis.memory import NotAMemory
from stqla.step.memories import survey
from stqla.step.program import Program, rebuild
from stqla.step.value import Axis, Shape, Value, count, m, strides_of, union


def single_keys(program: Program) -> Program:
    return _merge_keys(_split_reads(program))


def _split_reads(program: Program) -> Program:
    """A read that also sums along heads or queries leaves that to a sum of its own."""
    found, keys = survey(program), dict[Value, Shape]()
    for state, loop in found.loops.items():
        if state not in found.refusals and (key := found.key(state)):
            later = {read for read in found.reads(state) if read.op != "amax"}.difference(loop)
            keys |= {read: key for read in later if len(read.over) > len(key)}

    def visit(value: Value, args: tuple[Value, ...]) -> Value:
        if value not in keys:
            return rebuild(value, args)
        kept = tuple(axis for axis in union(args) if axis not in keys[value])
        return Value("sum", (replace(value, args=args, axes=kept),), value.axes, value.dtype)

    return program.rewritten(visit) if keys else program


def _merge_keys(program: Program) -> Program:
    """The axes of a key become one throughout its loop, if they lie side by side there."""
    found, keys = survey(program), dict[Value, Shape]()
    for state in found.loops:
        with suppress(NotAMemory):
            if len(found.key(state)) > 1:
                memory = found.memory(state)
                members, key = memory.spelled().members - memory.opened, memory.key
                if _merged_state(state, key) and all(_merged(v.axes, key) for v in members):
                    keys |= dict.fromkeys(members, key)
    if not keys:
        return program
    pasts = {past: _merged_state(past, keys[past]) for past in program.states if past in keys}

    def visit(value: Value, args: tuple[Value, ...]) -> Value:
        if value not in keys:
            return rebuild(value, args)
        args = tuple(_merged_value(arg, keys[value]) for arg in args)
        axes = _merged(value.axes, keys[value]) or ()
        return m.view(pasts.get(value) or replace(value, args=args, axes=axes), value.axes)

    new = program.mapped(visit)
    nexts = ((pasts.get(past) or past, new[value]) for past, value in program.states.items())
    outputs = {name: new[value] for name, value in program.outputs.items()}
    return replace(program, outputs=outputs, states={p: m.view(v, p.axes) for p, v in nexts})


def _merged(axes: Shape, key: Shape) -> Shape | None:
    """The axes with those of the key as one. None if they have only some, or have them apart."""
    if set(key).isdisjoint(axes):
        return axes
    at = min(axes.index(axis) for axis in key if axis in axes)
    whole = Axis("#" + "".join(axis.name for axis in key), count(key))
    return (*axes[:at], whole, *axes[at + len(key) :]) if axes[at : at + len(key)] == key else None


def _merged_value(value: Value, key: Shape) -> Value:
    if _merged(value.axes, key) is None:
        value = m.spread(value, (*(axis for axis in value.axes if axis not in key), *key))
    return m.view(value, _merged(value.axes, key) or ())


def _merged_state(past: Value, key: Shape) -> Value | None:
    """None unless one stride steps through the whole key in its name's tensor."""
    at, strides = past.axes.index(key[0]), past.part.strides
    axes, last = _merged(past.axes, key), at + len(key) - 1
    if not axes or strides[at : last + 1] != strides_of(key, strides[last]):
        return None
    part = past.part._replace(strides=strides[:at] + strides[last:])
    return replace(past, axes=axes, label=past.label._replace(part=part))
