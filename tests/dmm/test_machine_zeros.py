"""What a 0 means, which is the same whether or not gradients are tracked."""

import random
from math import inf

import pytest
import torch
from torch.testing import assert_close

from stqla.dmm import NEURONS, Constant, Linear, Machine, V, blend, to_cell, wire

either_way = pytest.mark.parametrize("tracked", [False, True])
ONES = torch.ones(3, dtype=torch.float64)


def zero(tracked):
    return torch.zeros((), dtype=torch.float64, requires_grad=tracked)


def present(value):
    """The vectors and the non-zero numbers, as tensors."""
    leaves = {p: torch.as_tensor(x, dtype=torch.float64).detach() for p, x in value.leaves.items()}
    return {path: leaf for path, leaf in leaves.items() if leaf.ndim or leaf != 0}


@either_way
@pytest.mark.parametrize("rewrites", [False, True])
def test_a_link_of_weight_zero_carries_a_vector_of_zeros(tracked, rewrites):
    links = {"sigmoid": {"input": zero(tracked)}} | ({"Self": "Self"} if rewrites else {})
    machine = Machine(wire(links))
    resumed = machine.run(2)[-1].machine()
    for each in (machine, resumed, Machine(machine.matrix), blend(machine, machine, 0.5)):
        last = each.run(3, {"input": [{"a": ONES}] * 3})[-1]
        assert_close(present(last.output("sigmoid")), {("a",): ONES / 2})
        assert "sigmoid" in each.neurons and "sigmoid" in last.neurons
    assert "sigmoid" not in machine.prune(0).neurons


def test_a_machine_of_zeros_has_a_gradient():
    machine = Machine(wire({"sigmoid": {"input": zero(False)}}))
    machine.weights.requires_grad_()
    machine.run(2, {"input": [ONES]}).output("sigmoid").sum().backward()
    assert machine.weights.grad.tolist() == [3 * 0.25]


def test_a_cell_keeps_the_width_that_a_zero_weight_carries():
    links = {"sigmoid": {"input": zero(False)}, "dot.x": "sigmoid", "dot.y": "c"}
    machine = Machine(wire(links), {"c": Constant(ONES)})
    rnn = to_cell(machine, {"input": 3}, ["dot", "sigmoid"]).compile(backend="reference")
    dot, sigmoid = rnn(ONES.expand(3, 1, 3))[0]
    assert (dot[-1].item(), sigmoid[-1].tolist()) == (1.5, [[0.5] * 3])


@either_way
@pytest.mark.parametrize(
    "links",
    [
        {"identity": "W", "W": "input"},
        {"identity": "product", "product.x": "input", "product.y": "vector"},
        {"identity": "product", "product.x": "infinity", "product.y": "input"},
        {"identity": "dot", "dot.x": "input", "dot.y": "vector"},
        {"identity": {"input": inf}},
        {"identity": "count", "count": "input"},
        {"identity": "mask", "mask.x": "vector", "mask.y": "input"},
        {"identity": "input", "Self.y": "product", "product.x": "input:root", "product.y": "link"},
    ],
)
def test_the_number_zero_creates_nothing(links, tracked):
    neurons = {
        "W": Linear(ONES[:, None]),
        "vector": Constant({"a": ONES}),
        "infinity": Constant({"a": inf}),
        "link": Constant(wire({"identity": "vector"})),
        "count": lambda v: {"out": len(list(v["x"]))},
        "mask": lambda v: {"out": v["x"].mask(v["y"])},
    }
    feed = {"input": [{"a": zero(tracked)}] * 5, "input:root": [zero(tracked)] * 5}
    for state in Machine(wire(links), neurons).run(5, feed):
        assert present(state.output("identity")) == {}


def test_a_gradient_passes_through_a_function_at_zero():
    weight = zero(True)
    machine = Machine(wire({"f": {"input": weight}}), {"f": lambda v: {"out": 2 * v["x"]}})
    machine.run(2, {"input": [3]}).output("f").sum().backward()
    assert weight.grad == 6


@either_way
def test_self_removes_a_link_by_changing_its_weight_to_zero(tracked):
    link = wire({"sigmoid": "input"})
    machine = Machine(link + wire({"Self.y": "input:edit"}))
    machine.weights.requires_grad_(tracked)
    last = machine.run(4, {"input": [ONES] * 4, "input:edit": [-link]})[-1]
    assert present(last.outputs["sigmoid"]) == {} and len(last.machine().links) == 2


@either_way
@pytest.mark.parametrize("amount, links", [(0, 1), (0.5, 2), (torch.tensor(0.0), 2)])
def test_a_blend_has_the_links_of_each_machine_with_a_share(amount, links, tracked):
    a, b = Machine(wire({"tanh": "input"})), Machine(wire({"tanh": {"input": -1, "tanh": 1}}))
    b.weights.requires_grad_(tracked)
    assert len(blend(a, b, amount).links) == links


@pytest.mark.parametrize("seed", range(20))
def test_tracking_gradients_changes_no_result(seed):
    rng = random.Random(seed)
    names = ["sigmoid", "relu", "product", "dot", "max_norm", "compare", "cos", "gt", "div"]
    targets = [f"{name}.{port}" for name in names for port in NEURONS[name].ports]
    sources = [*names, "W", "mine", *["input"] * 4]
    links = {t: rng.sample(sources, 2) for t in [*targets, "mine.x", "mine.y"]} | {"W": "max_norm"}
    edit = wire({"cos": "W"}) - wire({"W": "max_norm"})
    neurons = {"W": Linear(ONES[:, None]), "mine": lambda v: {"out": v["x"].mask(v["y"])}}
    machine = Machine(wire(links | {"Self.y": "input:edit"}), neurons)
    weights = [rng.choice([0, 1, -1]) for _ in machine.links[:-3]] + [1, 1, 1]
    values = [V({p: rng.choice([0, 1, -1, ONES]) for p in [(), ("a",), ("b",)]}) for _ in range(6)]
    feed = {"input": values, "input:edit": [0, edit, 0, -edit]}
    runs = []
    for tracked in (False, True):
        machine.weights = torch.tensor(weights, dtype=torch.float64, requires_grad=tracked)
        runs.append(machine.run(6, feed))
    for plain, tracked in zip(*runs, strict=True):
        assert_close(present(tracked.outputs), present(plain.outputs), equal_nan=True)
        assert tracked.machine().links == plain.machine().links
