"""The functions on the CPU's kernels, in constants and in initial values."""

import re
from fractions import Fraction

import pytest
import torch

import stqla
from stqla import compiler
from stqla.targets.cpu import target
from stqla.targets.cpu.across import choice
from tests.kernels import functions
from tests.kernels.harness import Subject, compare

F32, F64 = torch.float32, torch.float64


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("check", functions.CHECKS)
def test_values_and_gradients_are_pytorchs(check, dtype):
    check(dtype)


@pytest.mark.parametrize(("size", "matrices", "sides", "dtype"), functions.SYSTEMS, ids=str)
def test_solve_and_logdet_are_pytorchs(size, matrices, sides, dtype):
    functions.check_systems(size, matrices, sides, dtype)


@pytest.mark.parametrize(("size", "dtype"), [(3, F32), (5, F64)], ids=str)
def test_a_bad_system_spoils_only_itself(size, dtype):
    functions.check_bad_systems(size, dtype)


def test_ordered_operations_on_a_loop():
    compare(Subject(stqla.parse(functions.LOOP), 4, 19, lengths=True, reset=True), 37, 3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_older_processors(older_processor, dtype):
    for check in functions.CHECKS:
        check(dtype)
    functions.check_systems(5, True, True, dtype)


def forward_code(cell, input_size):
    program = Subject(cell, input_size, functions.WIDTH).variant().program
    return target.source({"forward": compiler.plan(program, target, compiler.Task(save=True))})


def test_the_soft_side_of_a_surrogate_is_left_to_backward():
    cell = "cell C(x: H) -> y\n v = v[t-1] + x - y[t-1]\n y = {}"
    spellings = "v > 1", "surrogate(v > 1, atan(v) / 3)", "(v > 1) + atan(v) / 3"
    plain, spiking, soft = (
        forward_code(stqla.parse(cell.format(y)), functions.WIDTH).count("fdiv") for y in spellings
    )
    assert plain == spiking < soft


def test_code_for_a_system_is_straight_if_tiny_and_does_not_grow_if_large(monkeypatch):
    # Some sizes would get a second copy of their loops, with rows across the lanes.
    monkeypatch.delitem(choice.MARGINS, "f32")

    def code(size):
        return forward_code(functions.systems(size, False, False), size * size)

    loops = {
        size: len(re.findall(r"^head\d+:", code(size), re.MULTILINE)) for size in (2, 4, 8, 64)
    }
    assert loops[2] == loops[4] < loops[8] == loops[64]


def test_constants_are_exact_where_they_can_be():
    cell = stqla.parse("""cell C(x: H) -> y
        size K = floor(H / 3)
        const a = (layer - 7) % 3 + ceil(-0.5) + round(2.5) + round(0.1 * 35)
        const b = clamp(1 / 3, 0, 1) * sign(-0.1) + leaky_relu(-1, negative_slope=0.1) + -0.7 % 0.2
        const c = min(floor(inf), elu(1000) + logsigmoid(1000))
        param w: K
        y = (a + b + c) * x + sum(w)""")
    binding = cell.bind(29, 29)
    assert binding.sizes["K"] == 9
    assert [binding.consts[name] for name in "abc"] == [8, Fraction(-1, 3), 1000]


def test_constants_and_initial_values_are_pytorchs():
    calls = functions.COORDINATEWISE
    lines = ["cell C(x: H) -> y", "const a = -0.7", "const b = 0.3", "const c = 2"]
    for i, call in enumerate(calls):
        lines += [f"const c{i} = {call}".replace("rsqrt(a)", "rsqrt(b)")]
        lines += [f"param p{i}: H = " + re.sub(r"\ba\b", "(index(H) + 0.5)", call)]
    lines.append("y = x + " + " + ".join(f"c{i} * p{i}" for i in range(len(calls))))
    cell = stqla.parse("\n".join(lines))
    consts, weights = cell.bind(4, 4).consts, stqla.compile(cell, 4, 4).state_dict()
    a, b, c = torch.tensor([-0.7, 0.3, 2], dtype=F64)
    for i, (call, function) in enumerate(calls.items()):
        rest = [b, c][: len(re.findall(r"\b[bc]\b", call))]
        expected = function(b if function is torch.rsqrt else a, *rest).item()
        assert float(consts[f"c{i}"]) == pytest.approx(expected, rel=1e-14), call
        functions.assert_near(weights[f"l0.p{i}"], function(torch.arange(4.0) + 0.5, *rest), call)
