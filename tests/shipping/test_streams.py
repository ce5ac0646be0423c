"""Frozen streams against their modules on the reference back end."""

import copy
import gc
import os
import pickle
import signal
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from math import prod

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_map

import stqla
from stqla import catalog
from stqla.measure import Shape, Trial
from stqla.testing import cells
from tests.catalog.trials import SIZES, nudged_trial
from tests.kernels.awkward import AWKWARD

SIMPLE = (
    "cell C(x: X) -> h: H\n param W, U\n param h0: H\n init h = h0\n h = tanh(W @ x + U @ h[t-1])"
)
# Long lines with short ones and single steps between, and starts that read a static input.
EVERYTHING = """
cell C(x: H, s: S static, gain: scalar) -> y: H, total: scalar
  size S = 2
  param W: H -> H
  param P, Q: S -> H
  init y = tanh(Q @ s)
  echo = 0.5 * W @ y[t-70] + 0.2 * y[t-1] - 0.2 * y[t-77] + 0.1 * y[t-150]
  y = tanh(gain * locked_dropout(x[t-200] + x, 0.5) + echo + sigmoid(P @ s))
  total = 0.5 * total[t-1] + mean(y)
"""


def build(text, *sizes, **options):
    return stqla.compile(stqla.parse(text), *sizes, backend="reference", **options)


def random_inputs(rnn, steps, batch):
    sizes, cell = rnn.l0._binding.sizes, rnn.cell
    return tuple(
        torch.randn(*[steps] * (name not in cell.statics), batch, prod(sizes[a] for a in axes))
        for name, axes in cell.inputs.items()
    )


def part(xs, index):
    """Some steps of inputs with a batch. A static one has a dimension fewer."""
    return tuple(x[index] if x.dim() == 3 else x for x in xs)


def close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@torch.no_grad()
def check_stream(rnn, xs, cuts, tolerance=2e-5):
    """Runs blocks of these lengths, where None is a step, and compares outputs and states."""
    stream, state, start = stqla.freeze(rnn, xs[0].shape[1]), None, 0
    rnn.eval()
    for steps in cuts:
        block = part(xs, start if steps is None else slice(start, start + steps))
        ours, theirs = (stream.step, rnn.step) if steps is None else (stream, rnn)
        torch.manual_seed(start)
        expected, state = theirs(block, state)
        torch.manual_seed(start)
        close(ours(block), expected, tolerance)
        close(stream.state, state, tolerance)
        start += 1 if steps is None else steps
    return stream


@pytest.fixture(scope="module")
def simple():
    torch.manual_seed(0)
    rnn = build(SIMPLE, 3, 5).requires_grad_(False)
    return rnn, stqla.freeze(rnn, 2)


@pytest.fixture(scope="module")
def everything():
    torch.manual_seed(0)
    rnn = build(EVERYTHING, 3, 3, num_layers=2, dropout=0.5).requires_grad_(False)
    return rnn, stqla.freeze(rnn, 3), random_inputs(rnn.eval(), 700, 3)


def test_lines_statics_and_layers_in_blocks_of_any_length(everything):
    rnn, _, xs = everything
    check_stream(rnn, xs, [1, 0, None, 69, 3, 450, None, None, 3, 3, 140])


def test_noise_is_that_of_the_module():
    text = "cell C(x: H) -> y: H\n y = 0.5 * y[t-1] + normal(x, 1) * bernoulli(sigmoid(x))"
    rnn = build(text, 3, 3, num_layers=2)
    check_stream(rnn, random_inputs(rnn, 9, 2), [3, 3, None, None])


@settings(max_examples=2)
@given(cells(max_stages=2, statics=True, dropout=True, noise=True))
def test_random_cells(cell):
    rnn = stqla.compile(cell, 3, 4, backend="reference")
    check_stream(rnn, random_inputs(rnn, 12, 2), [5, None, 6], 2e-4)


@pytest.mark.slow
@settings(max_examples=60)
@given(cells(statics=True, dropout=True, noise=True))
def test_more_random_cells_in_two_layers(cell):
    rnn = stqla.compile(cell, 9, 9, num_layers=2, backend="reference")
    check_stream(rnn, random_inputs(rnn, 30, 2), [5, None, 0, 24], 5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", catalog.names())
@pytest.mark.parametrize("batch", [1, 3])
def test_the_catalog(name, batch):
    shape, options = Shape(24, batch, 12), {"sizes": SIZES.get(name), "backend": "reference"}
    if name == "kalman":  # Its matrices would be no covariances once nudged, and amplify roundings.
        trial = Trial(stqla.load(name), shape, **options)
    else:
        trial = nudged_trial(name, shape, **options)
    check_stream(trial.rnn, [x.detach() for x in trial.inputs], [4, None, 19], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_cells_beyond_a_fused_loop(name):
    rnn = build(AWKWARD[name], 70, 90)
    check_stream(rnn, random_inputs(rnn, 60, 2), [4, None, 55], 1e-3)


@pytest.mark.parametrize(
    "body",
    [
        "y = x",
        "param b: H\n y = b + 1",
        "param W, U: H -> H\n y = x\n z = W @ x + U @ x + W.T @ (U @ x[t-1])",
        "param W, U: H -> H\n param b: H\n y = b\n z = tanh(W @ x + U @ z[t-1])",
        "y = x[t-70]",
        "param b: H\n init c = b\n c = 1 + 0 * b\n y = x * c[t-80]",
        "param w: (H, L)\n size L = 70\n y = sum(w * window(x, L), L) + x[t-300]",
        "param a: complex H\n init c = a\n c = a * c[t-90] + x\n y = real(c) - imag(c[t-2])",
    ],
)
@pytest.mark.slow
def test_layers_that_only_pass_on_or_delay(body):
    outputs = "y: H, z: H" if " z =" in body else "y: H"
    rnn = build(f"cell C(x: H) -> {outputs}\n {body}", 3, 3, num_layers=2)
    check_stream(rnn, random_inputs(rnn, 700, 2), [4, None, 695], 1e-4)


@pytest.mark.slow
def test_a_linear_memory_in_chunks():
    rnn = stqla.compile("gla", 16, 64, sizes={"K": 96}, backend="reference")
    check_stream(rnn, random_inputs(rnn, 700, 2), [40, None, 3, 650], 1e-3)


def test_rows_of_the_state_are_read_set_and_reset(everything):
    rnn, frozen, xs = everything
    stream, (early, late) = copy.copy(frozen), (part(xs, slice(90)), part(xs, slice(90, 99)))
    close(stream.state, rnn.initial_state(3))
    stream(early)
    _, state = rnn(early)
    close(stream.get_state(1), tree_map(lambda entry: entry[1], state))
    close(stream.get_state([2, 0]), tree_map(lambda entry: entry[[2, 0]], state))

    # Row 0 takes over from row 1, row 1 starts afresh, and row 2 goes on.
    stream.set_state(tree_map(torch.Tensor.numpy, stream.get_state(1)), 0)
    stream.reset(np.array([False, True, False]))
    assert stream.state["l0.y"][1].isnan().all() and "l0.y" not in stream.get_state(1)
    stream.state = stream.state
    expected, _ = rnn(late, tree_map(lambda entry: entry[[1, 1, 2]], state))[0]
    expected[:, 1] = rnn(late)[0][0][:, 1]
    close(copy.copy(stream)(late)[0], expected)
    close(stream(late)[0], expected)

    stream.reset()
    close(stream(late), rnn(late)[0])
    stream.state = state
    close(stream(dict(zip(["gain", "s", "x"], late[::-1], strict=True))), rnn(late, state)[0])


def test_a_state_that_was_read_is_a_copy_and_a_bad_one_changes_nothing(simple):
    stream = copy.copy(simple[1])
    before = stream.state
    stream(torch.ones(1, 2, 3))
    close(before, simple[0].initial_state(2))
    after = stream.state
    for state, error, words in (
        ({"l0.h": torch.zeros(5)}, ValueError, r"shape \(2, 5\)"),
        ({"l0.h": torch.zeros(2, 5, dtype=torch.int64)}, ValueError, "dtype"),
        (before | {"h": torch.zeros(2, 5)}, ValueError, "unknown state 'h'"),
        (torch.zeros(2, 5), TypeError, "a dict"),
    ):
        with pytest.raises(error, match=words):
            stream.state = state
    for rows, error in (2, IndexError), ([True], IndexError), (0.0, TypeError), (True, TypeError):
        with pytest.raises(error):
            stream.reset(rows)
    stream.reset([])
    close(stream.state, after, 0)


def test_converted_modules_keep_their_form_of_state():
    lstm, x = torch.nn.LSTM(3, 4, 2, batch_first=True).requires_grad_(False), torch.randn(1, 6, 3)
    stream, (y, state) = stqla.freeze(stqla.from_torch(lstm)), lstm(x)
    close(stream(x), y)
    close(stream.state, state)
    stream.reset()
    stream.state = state
    close(stream(x[0]), lstm(x, state)[0][0])
    stream.state = state = lstm(x[0])[1]
    close(stream(x[0]), lstm(x[0], state)[0])


def test_ports_keep_their_axes():
    text = """cell C(k: (G, K), g: scalar) -> S: (G, K), n: scalar
      size G = 2
      size K = 3
      S = sigmoid(g) * S[t-1] + k
      n = sum(S, (G, K))"""
    rnn = build(text, flatten=False, batch_first=True)
    stream, k, g = stqla.freeze(rnn), torch.randn(1, 4, 3, 2).mT, torch.randn(1, 4)
    y, state = rnn((k, g))
    close(stream((k, g)), y)
    found = stream.step((k[0, 0].numpy(), g.numpy()[0, 0]))
    close(
        tuple(torch.from_numpy(each)[None] for each in found),
        rnn.step((k[:, 0], g[:, 0]), state)[0],
    )
    with pytest.raises(ValueError, match=r"input g to have shape \(1, 4\), but got \(1, 3\)"):
        stream((k, g[:, :3]))


def misaligned(x):
    moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    moved[...] = x
    return moved


LAYOUTS = {
    "plain": np.copy,
    "misaligned": misaligned,
    "columns first": np.asfortranarray,
    "rows first": lambda x: x.swapaxes(0, 1).copy().swapaxes(0, 1),
    "reversed": lambda x: x[::-1].copy()[::-1],
    "gaps in time": lambda x: x.repeat(2, 0)[::2],
    "gaps in features": lambda x: x.repeat(2, 2)[..., ::2],
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "unpickled": lambda x: pickle.loads(pickle.dumps(x)),
    "a subclass": lambda x: x.view(np.recarray),
}


def test_arrays_in_any_layout_after_any_other(simple):
    rnn, stream, x = simple[0], copy.copy(simple[1]), torch.randn(4, 2, 3)
    expected = rnn(x)[0].numpy()
    for layout in LAYOUTS.values():
        for each in np.copy, layout, layout:
            stream.reset()
            y = stream(each(x.numpy()))
            assert type(y) is np.ndarray and y.flags.c_contiguous and y.flags.owndata
            close(y, expected)


@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        (np.zeros((4, 2, 3)), ValueError, "dtype float32, but got float64"),
        (np.zeros((4, 2, 3), np.int32), ValueError, "but got int32"),
        (np.zeros((4, 2, 3), "M8[s]"), ValueError, "but got datetime64"),
        (np.zeros((4, 2, 3), np.dtype("f").newbyteorder()), ValueError, "but got [<>]f4"),
        (np.zeros((4, 2, 4), "f")[..., :2], ValueError, r"shape \(4, 2, 3\), but got \(4, 2, 2\)"),
        (np.zeros((4, 1, 3), "f"), ValueError, "batch=2, .* has a batch of 1"),
        (np.zeros((4, 3), "f"), ValueError, "batch=2, .* has no batch"),
        (np.zeros((4, 2, 3, 1), "f"), ValueError, "4 dimensions"),
        (torch.zeros(4, 2, 3).bfloat16(), ValueError, "but got torch.bfloat16"),
        (torch.zeros(4, 2, 3, device="meta"), ValueError, "on cpu"),
        (torch.zeros(4, 2, 3).to_sparse(), ValueError, "dense"),
        (np.zeros((4, 2, 3), "f").data, TypeError, "memoryview"),
        ([[1.0, 2.0, 3.0]], TypeError, "a NumPy array or a tensor, but got list"),
        ({"u": np.zeros((4, 2, 3), "f")}, ValueError, "no input 'u'"),
    ],
)
def test_bad_input_is_refused_even_after_a_good_one(simple, x, error, words):
    stream = copy.copy(simple[1])
    stream(np.ones((4, 2, 3), "f"))
    state = stream.state
    with pytest.raises(error, match=words):
        stream(x)
    close(stream.state, state, 0)


def test_an_output_too_large_to_allocate_loses_nothing(simple):
    stream = copy.copy(simple[1])
    with pytest.raises(MemoryError):
        stream(np.broadcast_to(np.ones(3, "f"), (2**50, 2, 3)))
    close(stream.state, simple[1].state, 0)


def test_a_call_allocates_its_output_and_keeps_nothing(everything):
    stream, xs = copy.copy(everything[1]), tuple(x.numpy() for x in part(everything[2], slice(50)))
    size, counts = sum(y.nbytes for y in stream(xs)), [*map(sys.getrefcount, (*xs, xs))]
    tracemalloc.start()
    for _ in range(200):
        stream(xs)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size <= peak < size + 1000 and kept < 500
    assert counts == [*map(sys.getrefcount, (*xs, xs))]


def test_copies_share_the_weights_and_outlive_all_else():
    rnn, x = (
        build("cell C(x: X) -> y: H\n param W\n y = y[t-1] + W @ x", 300, 300),
        torch.randn(1, 300),
    )
    expected, stream = 2 * rnn(x)[0].detach(), stqla.freeze(rnn)
    stream(x)
    rnn.l0.W.data.zero_()
    tracemalloc.start()
    twin = copy.deepcopy(stream)
    found = twin(x)
    assert tracemalloc.get_traced_memory()[0] < rnn.l0.W.nbytes / 10
    tracemalloc.stop()
    close(found, expected)
    close(stream(x), expected)
    del stream, rnn
    gc.collect()
    close(twin(x), 1.5 * expected)
    with pytest.raises(TypeError, match="freeze it again"):
        pickle.dumps(twin)


def test_threads_run_their_copies_and_take_turns_on_one_stream():
    counter = stqla.freeze(build("cell C(x: H) -> y: H\n y = y[t-1] + x + 0 * y[t-99]", 8))
    blocks = [np.ones((steps, 8), "f") for steps in (3000, 2000, 1000, 3000)]

    def count(stream, x):
        return np.concatenate([stream(x)[:, 0] for _ in range(20)])

    with ThreadPoolExecutor(4) as pool:
        apart = [*pool.map(count, [copy.copy(counter) for _ in blocks], blocks)]
        together = np.concatenate([*pool.map(count, [counter] * 4, blocks)])
    for counts in *apart, np.sort(together):
        assert np.array_equal(counts, np.arange(len(counts)) + 1)


def test_a_call_that_waits_for_a_reset_starts_from_its_static_input():
    text = "cell C(x: H, s: H static) -> y: H\n init y = s\n y = y[t-1] + x"
    stream, begun, found = stqla.freeze(build(text, 2)), threading.Event(), []
    given = np.ones((1, 2), "f"), np.full(2, 5, "f")
    stream(given)

    def run():
        begun.set()
        found.append(stream(given).tolist())

    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # So the other thread gives way only once it waits for its turn.
    try:
        with stream._lock:
            (thread := threading.Thread(target=run)).start()
            begun.wait()
            stream.reset()
    finally:
        sys.setswitchinterval(interval)
    thread.join()
    assert found == [[[6, 6]]]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_during_a_call_gets_the_stream_as_that_call_leaves_it(simple):
    stream, x = copy.copy(simple[1]), np.random.default_rng(0).random((500_000, 2, 3), "f")
    stream(x)
    after, begun = stream.state["l0.h"].numpy(), threading.Event()

    def run():
        begun.set()
        stream(x)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # So the other thread gives way only once it is in the call.
    try:
        (thread := threading.Thread(target=run)).start()
        begun.wait()
    finally:
        sys.setswitchinterval(interval)
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        os._exit(not np.allclose(stream.state["l0.h"].numpy(), after, atol=1e-5))
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_call_releases_the_gil(simple):
    """No thread is made to give way meanwhile, so this one runs on only if the call lets it."""
    stream, x, events = copy.copy(simple[1]), np.ones((100_000, 2, 3), "f"), []
    stream(x)

    def run():
        for _ in range(200):
            stream(x)
            if events:
                return True
        return False

    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        with ThreadPoolExecutor(1) as pool:
            saw_it = pool.submit(run)
            events.append("the first thread ran")
            assert saw_it.result()
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_weights_are_read_as_a_call_in_eval_would(dtype):
    rnn, x = build(SIMPLE, 3, 5, dtype=dtype), torch.randn(4, 2, 3)
    parametrizations.spectral_norm(rnn.l0, "U")
    prune.l1_unstructured(rnn.l0, "W", 0.5)
    rnn.l0.W_orig.data *= 2
    rnn.l0.parametrizations.U.original.data += 0.3
    before = copy.deepcopy(rnn.state_dict())
    stream = stqla.freeze(rnn, 2)
    assert all(each.training for each in rnn.modules())
    close(rnn.state_dict(), before, 0)

    rnn.eval()(x.to(dtype))
    plain = build(SIMPLE, 3, 5)
    plain.load_state_dict({f"l0.{name}": getattr(rnn.l0, name) for name in ("W", "U", "h0")})
    close(stream(x), plain(x)[0])


class Louder(stqla.Recurrent):
    def forward(self, x):
        return 2 * super().forward(x)[0]


def hooked():
    rnn = build(SIMPLE, 3, 5)
    rnn.register_forward_hook(lambda module, given, result: -result[0])
    return rnn


def infinite():
    rnn = build(SIMPLE, 3, 5)
    rnn.l0.W.data[0, 0] = torch.inf
    return rnn


@pytest.mark.parametrize(
    ("make", "options", "error", "words"),
    [
        (lambda: build(SIMPLE, 3, 5, bidirectional=True), {}, ValueError, "bidirectional"),
        (lambda: build(SIMPLE, 3, 5, device="meta"), {}, ValueError, "meta device"),
        (lambda: torch.nn.GRU(3, 5), {}, TypeError, "stqla.from_torch"),
        (lambda: Louder(stqla.parse(SIMPLE), 3, 5), {}, TypeError, "overrides forward"),
        (hooked, {}, ValueError, "remove the hook"),
        (infinite, {"weights": "int8"}, ValueError, "l0.W as int8"),
        (lambda: build(SIMPLE, 3, 5), {"weights": "int4"}, ValueError, "'int4'"),
        (lambda: build(SIMPLE, 3, 5), {"batch": 0}, ValueError, "whole number"),
    ],
)
def test_refusals_name_their_cause(make, options, error, words):
    with pytest.raises(error, match=words):
        stqla.freeze(make(), **options)


@pytest.mark.slow
def test_shared_matrices_in_blocks_with_fewer_steps_than_repeats_and_with_more():
    text = """cell C(x: (N, G, K)) -> y: (N, G, K), z: (N, G, K)
        size N = 5
        size G = 2
        size K = 70
        param R, U: K -> K per G
        param W: K -> K
        y = tanh(R @ x + U @ y[t-1])
        z = W @ x"""
    rnn = build(text)
    check_stream(rnn, random_inputs(rnn, 160, 3), [1, None, 2, 4, 5, 6, 0, 130])
