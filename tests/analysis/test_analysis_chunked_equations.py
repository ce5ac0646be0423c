"""The chunked equations that `explain` prints give the states and outputs of the loop."""

from functools import cache, reduce

import numpy as np
import pytest
import torch
from sympy import Indexed, Sum, Symbol

import stqla
from stqla.analysis.algebra.closed_form import s, t
from stqla.display.loops import chunked
from tests.compiler.memories import MEMORIES, READ, SIZES, cell_of, random_memory

STEPS = 4
ORDER = "NGAKV"  # Every array has all these axes, and those that it lacks have length 1.
BODIES = {name: body for name, body in MEMORIES.items() if "param" not in body}
BODIES |= {f"random {seed}": random_memory(seed) for seed in range(12)}


def laid_out(tensor, axes):
    array = tensor.numpy().reshape([SIZES[axis] for axis in axes])
    array = array.transpose(sorted(range(len(axes)), key=lambda at: ORDER.index(axes[at])))
    return array.reshape([SIZES[axis] if axis in axes else 1 for axis in ORDER])


def evaluator(equations, given, start):
    """Gives a name's value at a step, by the chunk's equations wherever it has one."""
    in_chunk = {str(left.base): right for left, right in equations.chunk}
    defined = equations.algebra.definitions | {name: x for x, name in equations.names.items()}

    @cache
    def named(name, now):
        if name in given:
            return given[name][now - 1]
        if name == "S[t-1]" or (name, now) == ("S", 0):
            return named("S", now - 1) if now else start
        return value(in_chunk[name] if name in in_chunk else defined[Symbol(name)], {t: now})

    def value(expr, times):
        if expr.is_Number or expr in times:
            return float(expr.subs(times))
        if isinstance(expr, Indexed):
            return named(str(expr.base), int(expr.indices[0].subs(times)))
        if expr.is_Symbol:
            return SIZES[expr.name] if expr.name in SIZES else named(expr.name, times[t])
        if isinstance(expr, Sum):
            _, first, last = (each.subs({t: times[t]}) for each in expr.limits[0])
            return sum(value(expr.function, times | {s: i}) for i in range(first, last + 1))
        name = expr.func.__name__
        if name == "Γ":
            since, until = (int(each.subs(times)) for each in expr.args)
            gates = (value(equations.gate, {t: i}) for i in range(since + 1, until + 1))
            return reduce(np.multiply, gates, 1.0)
        if name == "sum":
            over = [axis.name for axis in expr.args[1:]]
            whole = value(expr.args[0], times) * laid_out(
                torch.ones([SIZES[a] for a in over]), over
            )
            return whole.sum(tuple(map(ORDER.index, over)), keepdims=True)
        args = [value(arg, times) for arg in expr.args]
        if name == "where":
            return np.where(*args)
        return reduce({"Add": np.add, "Mul": np.multiply, "Pow": pow, "gt": np.greater}[name], args)

    return named


@pytest.mark.parametrize("name", BODIES)
def test_the_printed_chunk_equals_the_steps(name):
    torch.manual_seed(0)
    report = stqla.check(cell := cell_of(BODIES[name]))
    rnn = stqla.compile(cell, flatten=False, backend="reference", dtype=torch.float64)
    shapes = {name: [SIZES[axis] for axis in axes] for name, axes in cell.inputs.items()}
    x = {name: torch.randn(STEPS, *shape, dtype=torch.float64) for name, shape in shapes.items()}
    start, axes = torch.randn_like(rnn.initial_state()["l0.S"]), cell.values["S"].axes
    y, final = rnn(x, {"l0.S": start})

    given = {name: [laid_out(step, cell.inputs[name]) for step in x[name]] for name in x}
    equations = chunked(report, report.loops[0])
    named = evaluator(equations, given, laid_out(start, axes))
    np.testing.assert_allclose(named("S", STEPS), laid_out(final["l0.S"], axes), rtol=1e-9)
    if BODIES[name].endswith(READ):
        *_, last = equations.reads.values()
        np.testing.assert_allclose(named(last.name, STEPS), laid_out(y[-1], "GV"), rtol=1e-9)
