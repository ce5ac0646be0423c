"""Padding, resets and chunks change nothing: each piece behaves as if it were run alone."""

from itertools import pairwise

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map

import stqla
from tests.nn.zoo import NAMES, build, close, cut, gradients, inputs, join, loss

every_cell = pytest.mark.parametrize("name", NAMES)
both_backends = pytest.mark.parametrize("backend", ["auto", "reference"])


def random_state(rnn, batch):
    return {k: -torch.rand_like(v).requires_grad_() for k, v in rnn.initial_state(batch).items()}


def padded_with_nan(x, lengths):
    dead = torch.arange(len(tree_leaves(x)[0]))[:, None, None] >= torch.tensor(lengths)[:, None]
    return tree_map(lambda each: each.masked_fill(dead, torch.nan), x)


@every_cell
@both_backends
def test_a_padded_row_equals_its_solo_run(name, backend):
    rnn = build(name, bidirectional=True, backend=backend)
    x, lengths = inputs(rnn, 6, 4, grad=True), [6, 0, 1, 4]
    y, state = rnn(padded_with_nan(x, lengths), lengths=lengths)
    solos = [rnn(cut(x, slice(n), row)) for row, n in enumerate(lengths)]
    for row, (n, solo) in enumerate(zip(lengths, solos, strict=True)):
        close((cut(y, slice(n), row), cut(state, row)), solo)
        assert all((rest == 0).all() for rest in tree_leaves(cut(y, slice(n, None), row)))
    close(gradients(loss(y, state), rnn, x), gradients(loss(solos), rnn, x))


@every_cell
@both_backends
def test_each_segment_between_resets_equals_its_solo_run(name, backend):
    rnn = build(name, bidirectional=True, backend=backend)
    x = inputs(rnn, 6, 4, grad=True)
    starts = [[0], range(6), [], [2, 5]]
    reset = torch.tensor([[t in row for row in starts] for t in range(6)])
    y, state = rnn(x, reset=reset)
    rows = []
    for row, marks in enumerate(starts):
        edges = sorted({0, *marks, 6})
        runs = [rnn(cut(x, slice(a, b), row)) for a, b in pairwise(edges)]
        rows.append(join([run[0] for run in runs]))
        close(cut(y, slice(None), row), rows[-1])
        close(cut(state, row), {k: runs[0 if "reverse" in k else -1][1][k] for k in state})
    close(gradients(loss(y), rnn, x), gradients(loss(rows), rnn, x))


@pytest.mark.parametrize("name", ["tlstm", "peak"])
def test_nothing_crosses_a_reset_on_the_edge_of_a_chunk(name):
    rnn = build(name)
    x = inputs(rnn, 130, 2, grad=True)
    poisoned = {k: torch.full_like(v, torch.nan) for k, v in rnn.initial_state(2).items()}
    reset = torch.zeros(130, 2, dtype=torch.bool)
    reset[[0, 64]] = True
    y, _ = rnn(x, poisoned, reset=reset)
    close(y, torch.cat([rnn(x[:64])[0], rnn(x[64:])[0]]))
    (grad,) = torch.autograd.grad(loss(y[64:]), x)
    assert (grad[:64] == 0).all()
    assert (grad[64:] != 0).all()


def test_a_reset_in_the_padding_does_not_reach_the_reverse_direction():
    rnn = build("delays", bidirectional=True)
    x, state = inputs(rnn, 5, 2), random_state(rnn, 2)
    reset = torch.arange(5)[:, None].expand(5, 2) >= 3
    close(rnn(x, state, lengths=[3, 3], reset=reset), rnn(x, state, lengths=[3, 3]))


@every_cell
@both_backends
def test_whole_chunked_and_stepped_runs_agree(name, backend):
    rnn = build(name, backend=backend)
    x, start = inputs(rnn, 7, 2, grad=True), random_state(rnn, 2)
    whole = rnn(x, start)

    state, chunks = start, []
    for a, b in pairwise([0, 1, 1, 3, 7]):
        y, state = rnn(cut(x, slice(a, b)), state)
        chunks.append(y)
    chunked = join(chunks), state

    state, steps = start, []
    for t in range(7):
        y, state = rnn.step(cut(x, t), state)
        steps.append(cut(y, None))
    stepped = join(steps), state

    close(chunked, whole)
    close(stepped, whole)
    sources = [*rnn.parameters(), *tree_leaves(x), *start.values()]
    grads = [
        torch.autograd.grad(loss(run), sources, retain_graph=True, materialize_grads=True)
        for run in (whole, chunked, stepped)
    ]
    close(grads[1], grads[0])
    close(grads[2], grads[0])


def test_steps_with_resets_equal_the_whole_run():
    rnn = build("delays", num_layers=2)
    x, reset = inputs(rnn, 6, 3), torch.rand(6, 3) < 0.3
    y, final = rnn(x, reset=reset)
    state = lone = None
    for t in range(6):
        y_t, state = rnn.step(x[t], state, reset=reset[t])
        y_0, lone = rnn.step(x[t, 0], lone, reset=reset[t, 0])
        close((y_t, y_0), (y[t], y[t, 0]))
    close(state, final)


@pytest.mark.parametrize("batch_first", [False, True])
def test_packed_input_equals_padded_input_with_lengths(batch_first):
    rnn = build("several", bidirectional=True, batch_first=batch_first)
    x, lengths, start = inputs(rnn, 4, 4), [2, 4, 1, 3], random_state(rnn, 4)
    reset = torch.rand(4, 4) < 0.3

    def pack(padded):
        return pack_padded_sequence(padded, lengths, batch_first, enforce_sorted=False)

    expected = rnn(x, start, lengths, reset)
    for flags in (reset, pack(reset)):
        ys, state = rnn(tuple(map(pack, x)), start, reset=flags)
        close((tuple(pad_packed_sequence(y, batch_first)[0] for y in ys), state), expected)


@every_cell
@pytest.mark.parametrize("shape", [(0, 2), (3, 0)])
def test_empty_input_keeps_the_state_and_has_zero_gradients(name, shape):
    rnn = build(name)
    start = random_state(rnn, shape[1])
    y, state = rnn(inputs(rnn, *shape), start)
    assert tree_leaves(y)[0].shape == (*shape, 5)
    close(state, start)
    assert all((grad == 0).all() for grad in gradients(loss(y), rnn))


def test_an_infinity_stays_in_its_row_as_it_would_alone():
    rnn, x = stqla.compile("qrnn", 128, 128), torch.randn(64, 32, 128)
    x[10, 0, 0] = -torch.inf
    with torch.no_grad():
        y, alone = rnn(x)[0], rnn(x[:, 0])[0]
    assert not y.isnan().any()
    torch.testing.assert_close(y[:, 0], alone)


def test_a_large_step_does_not_reach_the_next_through_a_zero_matrix():
    text = "cell Taps(x) -> h\n param W\n param V = 0\n h = V @ x[t-1] + W @ x"
    rnn, x = stqla.compile(stqla.parse(text), 128, 128), torch.randn(64, 32, 128)
    x[10] *= 1e6
    torch.testing.assert_close(rnn(x)[0][11], x[11] @ rnn.l0.W.T)
