"""A step like the one before skips the checks, and must notice every way of being unlike it."""

import copy
import pickle
from itertools import permutations

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import stqla
from stqla.runtime.routine import Routine
from stqla.targets.internals import may_be_watched
from tests.nn.zoo import NAMES, build, close, cut, gradients, inputs, loss


def as_sequence(rnn, x, state, reset=None):
    y, state = rnn(cut(x, None), state, reset=None if reset is None else reset[None])
    return cut(y, 0), state


def warmed(name="tlstm", lead=(2,), **options):
    rnn = build(name, **options)
    x = inputs(rnn, *lead)
    state = {k: torch.rand_like(v) for k, v in rnn.initial_state(*lead).items()}
    rnn.step(x, state)
    return rnn, x, state


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("lead", [(2,), ()])
def test_a_repeated_step_skips_the_checks_and_gives_the_same(name, lead, monkeypatch):
    rnn, x, state = warmed(name, lead)
    expected = as_sequence(rnn, x, state)
    with monkeypatch.context() as patch:
        patch.setattr(Routine, "check", None)
        found = rnn.step(x, state)
    close(found, expected)
    close(gradients(loss(found), rnn), gradients(loss(expected), rnn))
    with torch.no_grad():
        close(rnn.step(x, dict(reversed(state.items()))), expected)


@pytest.mark.parametrize("name", ["tlstm", "several"])
def test_repeated_steps_with_no_gradient_take_strided_tensors_resets_and_stacks(name):
    rnn = build(name, num_layers=2, batch_first=True)
    x, reset, state = inputs(rnn, 3, 5), torch.rand(3, 5) < 0.3, rnn.initial_state(3)
    with torch.no_grad():
        y, final = rnn(x, reset=reset)
        for t in range(5):
            y_t, state = rnn.step(cut(x, slice(None), t), state, reset[:, t])
            close(y_t, cut(y, slice(None), t))
    close(state, final)


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_inputs_and_gradients_may_lie_in_memory_in_any_order(order):
    rnn = build("tlstm")
    x = inputs(rnn, 4, 2).requires_grad_()
    y = rnn(x)[0]
    seed = torch.randn_like(y)
    moved, moved_seed = (
        torch.empty_permuted(each.shape, order, dtype=each.dtype).copy_(each) for each in (x, seed)
    )
    for _ in range(2):
        close(found := rnn(moved)[0], y)
        close(torch.autograd.grad(found, moved, moved_seed), torch.autograd.grad(y, x, seed, True))


def test_repeated_steps_have_second_and_batched_gradients_and_may_be_changed_in_place():
    rnn, x, state = warmed("delays")

    def run(x, h):
        y, final = rnn.step(x, {**state, "l0.h": h})
        return y.mul_(2), final["l0.h"]

    args, checks = (x.requires_grad_(), state["l0.h"].requires_grad_()), {"fast_mode": True}
    assert torch.autograd.gradcheck(run, args, check_batched_grad=True, **checks)
    assert torch.autograd.gradgradcheck(run, args, **checks)


def test_a_checkpointed_step_is_replayed_as_it_first_ran():
    rnn = build("tlstm")
    x, state = inputs(rnn, 2), rnn.initial_state(2)
    found = gradients(loss(checkpoint(rnn.step, x, state, use_reentrant=False)), rnn)
    close(found, gradients(loss(as_sequence(rnn, x, state)), rnn))


def test_repeated_steps_in_half_precision():
    rnn, x, state = warmed("delays", dtype=torch.bfloat16)
    found, expected = rnn.step(x, state), as_sequence(rnn, x, state)
    close(found, expected)
    close(gradients(loss(found), rnn), gradients(loss(expected), rnn))


def swap_in_another_layer(rnn):
    text = rnn.cell.text.replace("tanh", "sin")
    rnn.l0 = stqla.compile(stqla.parse(text), 3, 5, dtype=torch.float64).l0


def negated(forward):
    return lambda *arguments: tree_map(torch.neg, forward(*arguments))


CHANGES = {
    "values": lambda rnn: rnn.reset_parameters(),
    "parameter": lambda rnn: setattr(rnn.l0, "Wz", nn.Parameter(torch.randn(3, 5).double().T)),
    "parametrized": lambda rnn: parametrizations.orthogonal(rnn.l0, "Wz"),
    "pruned": lambda rnn: prune.l1_unstructured(rnn.l0, "Wz", 0.5),
    "reordered": lambda rnn: prune.remove(prune.identity(rnn.l0, "Wz"), "Wz"),
    "hook": lambda rnn: rnn.l0.register_forward_hook(lambda m, a, y: tree_map(torch.neg, y)),
    "wrapped": lambda rnn: setattr(rnn.l0, "forward", negated(rnn.l0.forward)),
    "layer": swap_in_another_layer,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_module_is_seen(change):
    rnn, x, state = warmed()
    CHANGES[change](rnn)
    for _ in range(2):
        close(rnn.step(x, state), as_sequence(rnn, x, state))


def test_a_global_hook_is_seen():
    rnn, x, state = warmed()
    (y, _), called = rnn.step(x, state), []
    with nn.modules.module.register_module_forward_hook(lambda m, a, y: called.append(m)):
        close(rnn.step(x, state)[0], y)
    assert called == [rnn.l0, rnn]


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_every_kind_of_hook_makes_a_module_watched(kind):
    rnn, *_ = warmed()
    assert not may_be_watched(rnn)
    with getattr(rnn, f"register_{kind}_hook")(print):
        assert may_be_watched(rnn)


@pytest.mark.slow
def test_a_step_goes_through_a_subclass_and_through_compile():
    class Negated(stqla.Recurrent):
        def __call__(self, *arguments, **options):
            return tree_map(torch.neg, super().__call__(*arguments, **options))

    rnn, x, state = warmed()
    expected, graphs = rnn.step(x, state), []
    rnn.__class__ = Negated
    close(rnn.step(x, state), tree_map(torch.neg, expected))
    rnn.__class__ = stqla.Recurrent
    rnn.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    close(rnn.step(x, state), expected)
    assert len(graphs) == 1


def test_a_change_of_dropout_is_seen():
    rnn, x, state = warmed(num_layers=2)
    rnn.dropout = 1.0
    upper = {key.replace("l1", "l0"): entry for key, entry in state.items() if "l1" in key}
    alone = stqla.compile("tlstm", 5, 5, dtype=torch.float64)
    alone.l0.load_state_dict(rnn.l1.state_dict())
    close(rnn.step(x, state)[0], alone.step(x.new_zeros(2, 5), upper)[0])


def test_a_change_to_the_call_is_seen():
    rnn, x, state = warmed()
    reset = torch.tensor([True, False])
    calls = [(x, state, reset), (x, {"l0.c": state["l0.c"]}), (x[:1], cut(state, slice(1)))]
    for call in [*calls, (torch.complex(x, x).conj().imag, state)]:
        rnn.step(x, state)
        for _ in range(2):
            close(rnn.step(*call), as_sequence(rnn, call[0].resolve_neg(), *call[1:]))
    for bad in [{**state, "l0.h": x}, {**state, "l0.c": x}, {"l0.x": x, "l0.h": x}]:
        rnn.step(x, state)
        with pytest.raises(ValueError, match="state"):
            rnn.step(x, bad)


def test_a_change_of_mode_is_seen():
    rnn, x, state = warmed(dtype=None, num_layers=2, dropout=0.5)
    expected, _ = rnn.eval().step(x, state)
    with torch.autocast("cpu"):
        assert [rnn.step(x, state)[0].dtype for _ in range(2)] == [torch.bfloat16] * 2
    rnn.requires_grad_(False).step(x, state)
    assert rnn.requires_grad_().step(x, state)[0].requires_grad
    assert torch.func.jvp(lambda x: rnn.step(x, state)[0], (x,), (x,))[1].any()
    assert not any(torch.equal(rnn.train().step(x, state)[0], expected) for _ in range(2))


def test_a_module_that_has_stepped_can_be_copied():
    rnn, x, state = warmed()
    expected = rnn.step(x, state)
    copies = [copy.deepcopy(rnn), pickle.loads(pickle.dumps(rnn))]
    rnn.reset_parameters()
    close([each.step(x, state) for each in copies], [expected] * 2)


@pytest.mark.parametrize("early", [False, True])
def test_a_repeated_call_is_seen_by_a_tracing_mode(early):
    rnn, x, state = warmed()
    graph = make_fx(lambda x: rnn.step(x, state)[0], pre_dispatch=early)(x)
    close(graph(2 * x), rnn.step(2 * x, state)[0])


def test_a_repeated_call_is_seen_by_a_selective_checkpoint():
    first, second = (stqla.compile("tlstm", 4, 4).double() for _ in range(2))
    x = torch.randn(5, 3, 4, dtype=torch.float64, requires_grad=True)

    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.stqla.forward.default])

    y, _ = checkpoint(first, x, use_reentrant=False, context_fn=contexts)
    found, expected = loss(second(y)), loss(second(first(x)[0]))
    close(gradients(found, first, x), gradients(expected, first, x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_repeated_call_refuses_nested_tensors():
    rnn, xs, state = warmed("several")
    key = next(iter(state))
    with pytest.raises(ValueError, match=f"state '{key}' to be a dense tensor"):
        rnn.step(xs, state | {key: torch.nested.nested_tensor([*state[key]])})
    with pytest.raises(ValueError, match="the input to be a dense tensor"):
        rnn.step((torch.nested.nested_tensor([*xs[0]]), xs[1]), state)
    with pytest.raises(ValueError, match="input dt to be a dense tensor"):
        rnn.step((xs[0], torch.nested.nested_tensor([*xs[1]])), state)


def test_a_tensor_that_is_passed_twice_skips_the_checks_too(monkeypatch):
    rnn, x, state = warmed()
    rnn.l0.Wf = rnn.l0.Wz
    rnn.step(x, state)
    expected = as_sequence(rnn, x, state)
    with monkeypatch.context() as patch:
        patch.setattr(Routine, "check", None)
        close(rnn.step(x, state), expected)
    rnn.l0.Wf = nn.Parameter(rnn.l0.Wz[:-1].detach())
    with pytest.raises(ValueError, match=r"l0\.Wf.* to have shape"):
        rnn.step(x, state)


@pytest.mark.parametrize("name", ["dense", "delays"])
def test_a_step_whose_state_needs_only_some_gradients(name):
    """Its backward pass leaves the others out, which that of a sequence cannot."""
    rnn, x, state = warmed(name)
    sources = [x.requires_grad_(), *[entry.requires_grad_() for entry in [*state.values()][1:]]]
    found, expected = (
        torch.autograd.grad(loss(results), [*sources, *rnn.parameters()], materialize_grads=True)
        for results in (rnn.step(x, state), as_sequence(rnn, x, state))
    )
    close(found, expected)


def test_a_converted_layer_gives_the_same_state_once_it_is_watched():
    """Unwatched, it takes a shorter way with the same tensors."""
    lstm, x = nn.LSTM(4, 6), torch.randn(5, 3, 4)
    converted = stqla.from_torch(lstm)
    for _ in range(2):
        torch.testing.assert_close(converted(x), lstm(x))
        with converted.l0.register_forward_hook(lambda *_: None):
            torch.testing.assert_close(converted(x), lstm(x))
