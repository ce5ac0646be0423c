"""A row of a batch is computed as if it were alone."""

import random

import pytest
import torch
from torch.testing import assert_close

import stqla
from stqla.dmm import NEURONS, Constant, Linear, Machine, V, from_cell, wire


@pytest.mark.parametrize("path", [(), ("a",)])
@pytest.mark.parametrize("other", [0.0, 3.0])
def test_a_row_of_zeros_keeps_its_width(other, path):
    machine = Machine(wire({"sigmoid": "input", "dot.x": "sigmoid", "dot.y": "sigmoid"}))
    x = torch.tensor([[0.0] * 4, [other] * 4])
    assert machine.run(3, {"input": [{path: x}]})[-1].output("dot").leaf[0] == 4 * 0.5 * 0.5


@pytest.mark.parametrize("seed", range(12))
def test_a_row_alone_equals_the_row_in_a_batch(seed):
    rng = random.Random(seed)
    names = ["sigmoid", "relu", "product", "dot", "max_norm", "compare", "cos", "gt", "div"]
    targets = [f"{name}.{port}" for name in names for port in NEURONS[name].ports]
    neurons = {
        "W": Linear(torch.randn(4, 1, dtype=torch.float64)),
        "mine": lambda v: {"out": v["x"].mask(v["y"])},
    }
    sources = [*names, *neurons, *["input"] * 6]
    links = {t: {s: rng.uniform(-1, 1) for s in rng.sample(sources, 2)} for t in targets}
    machine = Machine(wire(links | {"W": "dot", "mine.x": "input", "mine.y": "relu"}), neurons)
    machine.weights.requires_grad_(seed % 2 == 1)

    def rows():
        return torch.randn(3, 4) * (torch.rand(3, 1) < 0.5)

    feed = [{path: rows() for path in rng.sample([(), ("a",), ("a", "b")], 2)} for _ in range(4)]
    together = machine.run(4, {"input": feed})
    for row in range(3):
        alone = machine.run(4, {"input": [{p: x[row] for p, x in each.items()} for each in feed]})
        for one, many in zip(alone, together, strict=True):
            leaves = many.outputs.leaves.items()
            expected = {p: x[row] if getattr(x, "ndim", 0) == 2 else x for p, x in leaves}
            assert_close(dict(one.outputs.leaves), expected, equal_nan=True)


def test_a_vector_gate_that_is_shut_makes_no_link():
    links = {"product.x": "input", "product.y": "change", "Self.y": "product"}
    machine = Machine(wire(links), {"change": Constant(wire({"cos": "cos"}))})
    for gate in (0.0, 1.0):
        last = machine.run(4, {"input": [torch.tensor([gate])]})[-1]
        assert (last.output("cos") != V()) == bool(gate)


def test_a_batch_may_have_no_rows():
    unrolled = from_cell(stqla.compile("lnlstm", 3, 4))
    assert unrolled(torch.zeros(2, 0, 3)).shape == (2, 0, 4)
