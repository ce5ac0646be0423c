"""The elementary functions in C, on ordinary numbers and at the edges."""

from itertools import product
from math import inf, nan

import pytest
import torch

import stqla
from stqla.primitives import PRIMITIVES
from tests.c import builds
from tests.c.builds import Build, expected, run

EDGES = [0.0, -0.0, 1e-30, 0.3, -0.7, 0.5, -1, 1, 2, -2.5, 3, -20, 80, 1e4, -1e9, inf, -inf, nan]
CALLS = [
    f"{name}({', '.join('abc'[: record.arity])})"
    for name, record in PRIMITIVES.items()
    if record.public and not record.mixes and (record.grads or record.define) and name != "outer"
]
CALLS += ["a ** b", "a % b", "a / b", "-a", "(a < b) + (a >= c) * 2 + (a == b) * 4 + (a != c) * 8"]
FAST = "-O3 -ffast-math"
OTHER_BUILDS = [
    *(builds.NATIVE, builds.PLAIN_CPLUSPLUS, builds.WIDEST, builds.CLANG),
    *(builds.ARM, builds.ARM_CLANG, builds.BARE_M4, builds.BARE_M3),
    Build("g++ -x c++ -Ofast -march=native -DSTQLA_LANES=1"),
    Build(f"clang {FAST} -march=native"),
    Build(f"clang {FAST} -march=native -DSTQLA_LANES=1"),
    Build(f"aarch64-linux-gnu-gcc {FAST} -static", "qemu-aarch64"),
    Build(f"clang --target=aarch64-linux-gnu {FAST} -static", "qemu-aarch64"),
]


@pytest.mark.parametrize("space", ["H", *builds.slow("scalar")])
@pytest.mark.parametrize("build", [builds.FAST_MATH, *builds.slow(*OTHER_BUILDS)], ids=str)
def test_each_function_is_right_to_a_few_places(tmp_path, build, space):
    names = [f"y{i}" for i in range(len(CALLS))]
    inputs, outputs = (", ".join(f"{name}: {space}" for name in each) for each in ("abc", names))
    lines = [f"{name} = {call}" for name, call in zip(names, CALLS, strict=True)]
    cell = stqla.parse("\n".join([f"cell Functions({inputs}) -> {outputs}", *lines]))
    width = 16 if space == "H" else 1
    rnn = stqla.compile(cell, sizes={"H": width} if space == "H" else {})

    edges = torch.tensor([(a, b, b + 1) for a, b in product(EDGES, EDGES)])
    ordinary = torch.randn(2048 - len(edges), 3) * torch.randn(2048 - len(edges), 3).exp()
    xs = [each.reshape(-1, width) for each in torch.cat([edges, ordinary]).unbind(1)]
    stqla.to_c(rnn, tmp_path / "model")
    found = run(tmp_path, rnn, xs, build, calls=[len(xs[0])])
    faults = {}
    for call, y, right in zip(CALLS, found, expected(rnn, xs), strict=True):
        # These end in a difference, or a tail that the reference itself loses.
        least = 1e-6 if call.startswith(("gelu", "logaddexp")) else 1e-37
        wrong = ~torch.isclose(y, right, rtol=1e-6, atol=least, equal_nan=True)
        if "clang" in build.command and "-ffast-math" in build.command:  # as the manual says
            wrong &= right.isfinite() & ~(xs[0].isnan() | xs[1].isnan())
        if wrong.any():
            faults[call] = torch.stack([each[wrong] for each in (*xs, y, right)], 1)[:3].tolist()
    assert not faults
