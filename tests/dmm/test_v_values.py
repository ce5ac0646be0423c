"""V-values, and the built-in neurons as functions of them."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stqla.dmm import NEURONS, Linear, V

paths = st.lists(st.sampled_from("ab"), max_size=3).map(tuple)
values = st.dictionaries(paths, st.integers(-3, 3), max_size=5).map(V)


@settings(max_examples=30)
@given(values, values, values)
def test_values_form_a_vector_space(a, b, c):
    assert (a + b) + c == a + (c + b)
    assert 2 * (a - b) == a * 2 + b / -0.5
    assert not (a - a).leaves
    assert V(a.to_dict()) == a
    assert (a + b).combine(c) == a.combine(c) + b.combine(c)
    assert (a == b) == (a.leaves == b.leaves)


def test_a_number_may_stand_beside_branches():
    value = V({"a": 1}) + {"a": {"b": 2}}
    assert value.to_dict() == {"a": {(): 1, "b": 2}}
    assert (float(value["a"]), value["a", "b"].leaf, list(value)) == (1, 2, ["a"])
    assert not value["missing"]


@pytest.mark.parametrize("tracked", [False, True])
def test_zeros_are_dropped_unless_they_are_tensors(tracked):
    value = V({"a": 0, "b": {"c": torch.zeros(3)}, "d": torch.zeros((), requires_grad=tracked)})
    assert list(value.leaves) == [("b", "c"), ("d",)]
    assert not value and value == V()


def test_mask_and_combine():
    value = V({"a": {"u": 1, "v": 2}, "b": {"u": torch.tensor([1.0, 2.0])}, "c": 7})
    assert value.mask({"a": 2, "c": {"deeper": 1}}) == {"a": {"u": 2, "v": 4}}
    assert value.combine({"a": 2, "b": -1}) == {"u": torch.tensor([1.0, 0.0]), "v": 4}


def test_a_bad_leaf_is_named():
    with pytest.raises(TypeError, match=r"not str at \['a', 'b'\]"):
        V({"a": {"b": "1"}})


@pytest.mark.parametrize(
    "name, inputs, wanted",
    [
        ("identity", {"x": {"a": 1}}, {"a": 1}),
        ("accumulator", {"x": {"a": 1, "b": 1}, "y": {"a": -1}}, {"b": 1}),
        ("accumulator", {"x": 1, "y": torch.ones(2)}, torch.full((2,), 2)),
        ("product", {"x": 0.5, "y": {"a": {"b": 4}}}, {"a": {"b": 2}}),
        ("product", {"x": {"a": {"b": 4}, "c": 2, "d": 1}, "y": {"a": 2, "c": 3}},
         {"a": {"b": 8}, "c": 6}),
        ("dot", {"x": {"a": 2, "b": torch.ones(3), "c": 1}, "y": {"a": 3, "b": torch.ones(3)}}, 9),
        ("max_norm", {"x": {"a": -3, "b": {"c": 2}}}, 3),
        ("max_norm", {"x": {"a": 3, "b": torch.tensor([[1.0, -5], [0, 1]])}},
         torch.tensor([[5], [3]])),
        ("max_norm", {}, 0),
        ("compare", {"x": 3, "y": 1}, 2),
        ("compare", {"x": 1, "y": 3}, 0),
        ("max", {"x": {"a": -1, "b": 2}, "y": {"c": 1}}, {"b": 2, "c": 1}),
        ("where", {"x": {"a": 1}, "y": {"a": 2, "b": 2}, "z": {"a": 3, "b": 3}}, {"a": 2, "b": 3}),
        ("sigmoid", {}, 0.5),
        ("le", {}, 1),
        ("exp", {"x": {"a": -math.inf, "b": torch.zeros((), requires_grad=True)}}, 0),
    ],
)  # fmt: skip
def test_builtin_neurons(name, inputs, wanted):
    assert NEURONS[name](inputs) == {"out": wanted}


def test_linear_applies_to_each_leaf():
    linear = Linear(torch.tensor([[1.0, 2.0]]))
    assert linear({"x": {"a": torch.tensor([3.0, 4.0]), "b": 1}}) == {"out": {"a": 11, "b": 3}}
