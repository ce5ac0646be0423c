"""PyTorch's own modules are the oracle for stacks, directions, layouts and packing."""

import contextlib
import inspect
import re
import sys
import types
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.rnn import pack_sequence
from torch.utils._pytree import tree_leaves, tree_map

import stqla
from tests.nn.zoo import close, loss

MODULES = {
    "lstm": lambda: nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True),
    "projected": lambda: nn.LSTM(3, 5, bias=False, proj_size=2),
    "gru": lambda: nn.GRU(3, 5, 2),
    "tanh": lambda: nn.RNN(3, 5, bidirectional=True),
    "relu": lambda: nn.RNN(3, 5, nonlinearity="relu", bias=False),
}


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("lead", [(4, 2), (4,)])
def test_values_and_gradients_are_pytorchs(kind, lead):
    theirs = MODULES[kind]().double()
    ours = stqla.from_torch(theirs)
    x = torch.randn(*lead, 3, dtype=torch.float64, requires_grad=True)
    close(ours(x), theirs(x))

    start = tree_map(lambda h: torch.randn_like(h).requires_grad_(), theirs(x)[1])
    sources = [x, *tree_leaves(start)]
    grads = [torch.autograd.grad(loss(m(x, hx=start)), sources) for m in (ours, theirs)]
    close(*grads)

    # The weights' gradients agree if a step of descent leaves the two modules equal.
    for module in (ours, theirs):
        loss(module(x, start)).backward()
        torch.optim.SGD(module.parameters(), lr=0.1).step()
    close(ours(x, start), theirs(x, start))


def test_packed_sequences_are_pytorchs():
    theirs = MODULES["lstm"]().double()
    x = pack_sequence([torch.randn(n, 3).double() for n in (2, 5, 1)], enforce_sorted=False)
    start = tree_map(torch.randn_like, theirs(x)[1])
    close(stqla.from_torch(theirs)(x, start), theirs(x, start))


def test_a_converted_module_steps_with_tuples():
    theirs = MODULES["projected"]().double()
    ours, x = stqla.from_torch(theirs), torch.randn(3, 2, 3).double()
    state = ours.initial_state(2)
    for x_t in x:
        y_t, state = ours.step(x_t, state)
    y, final = theirs(x)
    close((y_t, state), (y[-1], final))
    with pytest.raises(TypeError, match=r"\(h, c\)"):
        ours(x, state[0])


def test_conversion_keeps_the_mode_and_frozen_weights_and_shares_no_memory():
    theirs = nn.GRU(3, 5, 2, dropout=0.5).eval()
    theirs.weight_hh_l1.requires_grad_(False)
    ours = stqla.from_torch(theirs)
    assert (ours.training, ours.dropout, ours.bias, ours.proj_size) == (False, 0.5, True, 0)
    frozen = {name for name, p in ours.named_parameters() if not p.requires_grad}
    assert frozen == {"l1.Whr", "l1.Whz", "l1.Whn"}
    everything = [*ours.parameters(), *theirs.parameters()]
    assert len({p.untyped_storage().data_ptr() for p in everything}) == len(everything)
    with pytest.raises(TypeError, match="but got Linear"):
        stqla.from_torch(nn.Linear(3, 5))


CELLS = {
    "lstm": lambda: nn.LSTMCell(3, 5),
    "gru": lambda: nn.utils.parametrizations.weight_norm(nn.GRUCell(3, 5), "weight_hh"),
    "tanh": lambda: nn.RNNCell(3, 5),
    "relu": lambda: nn.RNNCell(3, 5, bias=False, nonlinearity="relu"),
}


@pytest.mark.parametrize("kind", CELLS)
def test_a_cell_keeps_its_call_and_can_take_a_sequence(kind):
    theirs, x = CELLS[kind]().double(), torch.randn(4, 2, 3).double()
    ours = stqla.from_torch(theirs)
    close(ours(x[0, 0]), theirs(x[0, 0]))
    close(ours(x[0], ours.initial_state(2)), theirs(x[0]))
    found, expected = [None], [None]
    for x_t in x.requires_grad_():
        found.append(ours(x_t, hx=found[-1]))
        expected.append(theirs(x_t, hx=expected[-1]))
    close(found, expected)
    close(*(torch.autograd.grad(loss(states[1:]), x) for states in (found, expected)))
    outputs = torch.stack([tree_leaves(state)[0] for state in expected[1:]])
    close(deepcopy(ours).sequence(x), (outputs, expected[-1]))
    close(ours.step(x[1], found[1]), (outputs[1], expected[2]))
    with pytest.raises(ValueError, match="but got 3 dimensions"):
        ours(x)


class Squared(nn.Module):
    def __init__(self):
        super().__init__()
        # An expanded tensor cannot be written to.
        self.register_buffer("scale", torch.tensor(0.5).expand(15, 1), persistent=False)

    def forward(self, weight):
        return weight @ weight.T @ weight * self.scale


WRAPPERS = {
    "prune": lambda module, name: prune.random_unstructured(module, name, 0.5),
    "old weight_norm": nn.utils.weight_norm,
    "old spectral_norm": nn.utils.spectral_norm,
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "own": lambda module, name: parametrize.register_parametrization(module, name, Squared()),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_computed_weights_are_those_of_the_next_call(wrapper, mode, training):
    def make():
        module = nn.GRU(3, 5, 2).double().train(training)
        module.weight_ih_l1.requires_grad_(False)
        for name in ("weight_hh_l0", "weight_ih_l1"):
            WRAPPERS[wrapper](module, name)
        return module

    theirs, x = make(), torch.randn(4, 2, 3).double()
    with mode():
        theirs(x)  # This leaves computed weights behind, which the load makes stale.
    theirs.load_state_dict(make().state_dict())
    before = tree_map(torch.clone, (theirs.state_dict(), torch.get_rng_state()))
    with mode():
        ours = stqla.from_torch(theirs)
    torch.testing.assert_close((theirs.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    close(ours(x), theirs(x))
    loss(ours(x)).backward()
    frozen = {name for name, p in ours.named_parameters() if p.grad is None}
    # The old weight_norm makes trainable parameters even of a frozen weight.
    assert frozen == (set() if wrapper == "old weight_norm" else {"l1.Wir", "l1.Wiz", "l1.Win"})


def test_a_module_that_was_made_for_inference_converts():
    x = torch.randn(4, 2, 3).double()
    with torch.inference_mode():
        theirs = parametrizations.weight_norm(nn.GRU(3, 5).double(), "weight_hh_l0")
        close(stqla.from_torch(theirs)(x), theirs(x))


def test_autocast_rounds_no_weight_and_dropout_draws_nothing():
    theirs = WRAPPERS["own"](nn.GRU(3, 5, 2, dropout=0.5), "weight_hh_l0")
    before = torch.get_rng_state()
    with torch.autocast("cpu"):
        ours = stqla.from_torch(theirs)
    assert torch.equal(ours.l0.Whr, theirs.weight_hh_l0[:5])
    assert torch.equal(torch.get_rng_state(), before)


def test_tied_weights_stay_tied():
    theirs, x = MODULES["gru"]().double(), torch.randn(4, 2, 3).double()
    theirs.weight_hh_l1 = theirs.weight_ih_l1 = theirs.weight_hh_l0
    ours = stqla.from_torch(theirs)
    for module in (ours, theirs):
        loss(module(x)).backward()
        torch.optim.SGD(module.parameters(), lr=0.1).step()
    close(ours(x), theirs(x))


def test_a_subclass_converts_unless_it_changes_the_computation():
    class Named(nn.GRU):
        label = "encoder"

    class Residual(nn.GRU):
        def forward(self, x):
            return x + super().forward(x)[0]

    assert stqla.from_torch(Named(3, 3, device="meta")).l0.Whr.is_meta
    patched = nn.GRU(3, 3)
    patched.forward = nn.GRU(3, 3).forward
    for module in (Residual(3, 3), patched):
        with pytest.raises(TypeError, match=r"overrides nn\.GRU's forward"):
            stqla.from_torch(module)


HOOKS = ["forward", "forward_pre", "backward", "full_backward", "full_backward_pre"]


@pytest.mark.parametrize("kind", HOOKS)
def test_hooks_are_refused(kind):
    theirs = nn.GRU(3, 5)
    handle = getattr(theirs, f"register_{kind}_hook")(lambda *args: None)
    with pytest.raises(ValueError, match="remove the hook"):
        stqla.from_torch(theirs)
    handle.remove()
    stqla.from_torch(theirs)


def renamed(monkeypatch, original, private):
    """A file of PyTorch's as it would be if its names that match `private` were changed."""
    module = types.ModuleType(f"{original.__name__}_renamed")
    module.__package__ = original.__package__
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(re.sub(rf"\b{private}", r"\g<0>_renamed", inspect.getsource(original)), vars(module))
    return module


@pytest.mark.filterwarnings("ignore:Unable to retrieve source")
def test_weights_are_found_whatever_pytorch_calls_its_cache_of_them(monkeypatch):
    monkeypatch.setattr(nn, "GRU", renamed(monkeypatch, nn.modules.rnn, r"_(flat|all)_weight").GRU)
    theirs, x = nn.GRU(3, 5, 2).double(), torch.randn(4, 2, 3).double()
    assert not hasattr(theirs, "_flat_weights")
    WRAPPERS["spectral_norm"](theirs, "weight_hh_l0")
    WRAPPERS["prune"](theirs, "weight_ih_l1")
    theirs(x)
    close(stqla.from_torch(theirs)(x), theirs(x))


@pytest.mark.parametrize("kind", HOOKS)
def test_hooks_are_found_wherever_pytorch_keeps_them(monkeypatch, kind):
    moved = renamed(monkeypatch, nn.modules.module, r"_(for|back)ward_(pre_)?hooks\b").Module
    for method in ("__init__", *(f"register_{each}_hook" for each in HOOKS)):
        # Once anything has been compiled, Dynamo has wrapped `__init__`.
        function = getattr(nn.Module, method)
        function = inspect.getclosurevars(function).nonlocals.get("init", function)
        # `super()` in these methods must still find the real class.
        monkeypatch.setattr(function, "__code__", getattr(moved, method).__code__)
    theirs = nn.GRU(3, 5)
    getattr(theirs, f"register_{kind}_hook")(lambda *args: None)
    assert not hasattr(theirs, "_forward_hooks")
    with pytest.raises(ValueError, match="remove the hook"):
        stqla.from_torch(theirs)


def test_random_weights_are_refused():
    theirs = parametrize.register_parametrization(nn.GRU(3, 5), "weight_hh_l0", nn.Dropout())
    with pytest.raises(ValueError, match="weight_hh_l0 at random"):
        stqla.from_torch(theirs)
    assert torch.equal(stqla.from_torch(theirs.eval()).l0.Whr, theirs.weight_hh_l0[:5])


def test_hooks_on_a_layer_see_results_that_stay_as_they_are():
    lstm, x, seen = nn.LSTM(4, 6), torch.randn(5, 3, 4, requires_grad=True), []
    converted = stqla.from_torch(lstm)
    converted.l0.register_forward_hook(lambda module, given, results: seen.extend(results))
    converted.l0.register_full_backward_hook(lambda *gradients: None)
    _, (h, c) = converted(x)
    assert [each.shape for each in seen] == [(5, 3, 6), (3, 6), (3, 6)]
    torch.testing.assert_close((h.detach_(), c.detach_()), lstm(x)[1])
