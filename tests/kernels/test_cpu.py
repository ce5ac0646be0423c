"""The CPU kernels, against the reference loop in float64."""

from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stqla
from stqla import compiler, testing
from stqla.codegen import nests
from stqla.targets.cpu import driver, target, threads
from tests.kernels.awkward import AWKWARD, REARRANGED
from tests.kernels.harness import Subject, backpropagate, compare, leaves


@cache
def catalog_subject(name, width=21):
    return Subject(stqla.load(name), width, width)


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(threads, "WINDOW_BYTES", 1)
    monkeypatch.setattr(threads, "WINDOW_ROWS", 16)


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_cells(name):
    subject = Subject(stqla.parse(AWKWARD[name]), 19, 19)
    compare(subject, 1, 2)
    compare(subject, 35, 40, reverse=True)


@pytest.mark.parametrize(
    "name", ["swap", "scalars", "heads", "delta rule", "products in sequence", "delay lines"]
)
def test_awkward_cells_with_lengths_and_resets(name):
    subject = Subject(stqla.parse(AWKWARD[name]), 80, 80, lengths=True, reset=True)
    compare(subject, 37, 5, torch.float32)


@pytest.mark.parametrize("name", REARRANGED)
def test_rearranged_cells(name, three_threads, short_chunks):
    subject = Subject(stqla.parse(REARRANGED[name]), 19, 19, lengths=True, reset=True)
    # Unpacked matrices, workers that share each pass, and groups with their own gradients.
    for steps, batch in [(1, 1), (3, 2), (70, 1), (35, 6)]:
        compare(subject, steps, batch, reverse=batch == 1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", REARRANGED)
def test_rearranged_cells_in_narrower_dtypes(name, dtype):
    compare(Subject(stqla.parse(REARRANGED[name]), 7, 40), 20, 3, dtype)


@pytest.mark.parametrize("count", [8, pytest.param(20, marks=pytest.mark.slow)])
def test_random_cells(count):
    @settings(max_examples=count)
    @given(st.data())
    def check(data):
        cell = data.draw(testing.cells())
        options = {name: data.draw(st.booleans()) for name in ("lengths", "reset")}
        subject = Subject(cell, 5, data.draw(st.sampled_from([3, 9, 33])), **options)
        steps = data.draw(st.sampled_from([2, 17, 35]))
        compare(subject, steps, 3, reverse=data.draw(st.booleans()))

    check()


@pytest.mark.parametrize("steps", [1, 2, 15, 16, 17, 63, 64, 65])
@pytest.mark.parametrize("name", ["tlstm", "gru", "gla"])
def test_lengths_around_the_checkpoints(name, steps):
    compare(catalog_subject(name), steps, 3, torch.float32)


@pytest.mark.parametrize("width", [1, 16, 65, 401])
def test_widths(width):
    compare(Subject(stqla.load("tgru"), 7, width), 20, 9, torch.float32)


def test_products_of_several_blocks_in_every_direction():
    compare(Subject(stqla.load("tmr"), 790, 810), 2, 400)


@pytest.mark.parametrize("name", ["tlstm", "gru", "mamba"])
def test_every_way_of_sharing_a_call(name, three_threads, short_chunks):
    subject = Subject(stqla.load(name), 70, 70)
    for steps, batch in [(70, 1), (160, 1), (3, 2), (70, 5), (40, 3), (2, 100)]:
        compare(subject, steps, batch, reverse=steps == 70)


def test_the_threads_may_change_before_backward(three_threads, short_chunks):
    subject = Subject(stqla.load("tlstm"), 8, 8)
    tensors = leaves(subject.arguments(40, 6, torch.float64))
    got, expected = subject(tensors), subject.exact(tensors)
    torch.set_num_threads(1)
    torch.testing.assert_close(*(backpropagate(ys, tensors, got) for ys in (got, expected)))


@pytest.mark.parametrize("name", ["tlstm", "gru", "gla"])
def test_strided_arguments(name):
    subject = catalog_subject(name)
    _, *rest = subject.arguments(20, 6, torch.float32)
    count = len(subject.cell.params)
    weights = [torch.stack([weight, weight], -1)[..., 0] for weight in rest[:count]]
    states = [state[:1].expand_as(state) for state in rest[count:]]
    for x in (
        torch.randn(6, 20, 21).transpose(0, 1),
        torch.randn(41, 6, 43)[1::2, :, 1::2],
        torch.randn(20, 1, 21).expand(20, 6, 21),
        torch.randn(()).expand(20, 6, 21),
    ):
        compare(subject, 20, 6, torch.float32, arguments=[x, *weights, *states])


@pytest.mark.parametrize("shape", [(), (19,), (4, 19), (9, 1, 1)])
def test_gradients_with_stride_zero(shape):
    rnn = stqla.compile(stqla.parse(AWKWARD["products in sequence"]), 19, 19)
    x, seed = torch.randn(9, 4, 19), torch.randn(shape).expand(9, 4, 19)
    got, expected = (
        torch.autograd.grad(rnn(x)[0], list(rnn.parameters()), g) for g in (seed, seed.contiguous())
    )
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("name", ["tlstm", "gru"])
def test_saturated_gates(name):
    subject = catalog_subject(name)
    x, *rest = subject.arguments(30, 3, torch.float64)
    compare(subject, 30, 3, arguments=[x * 3000, *rest])


@pytest.mark.parametrize("name", ["tlstm", "lstm"])
def test_only_the_wanted_gradients(name):
    subject = catalog_subject(name)
    count = len(subject.variant().signature.reads)
    for chosen in (0, 1, count - 1):
        compare(subject, 20, 3, torch.float32, wanted=[chosen])


@pytest.mark.parametrize("name", ["heads", "products in sequence", "delay lines", "swap"])
def test_kernels_written_in_pieces(name, monkeypatch):
    monkeypatch.setattr(driver, "LARGE", 0)
    monkeypatch.setattr(nests, "NEST_OPERATIONS", 3)
    subject = Subject(stqla.parse(AWKWARD[name]), 23, 23, lengths=True)
    assert "stqla_piece" in subject.source(target, torch.float32)
    compare(subject, 35, 3, torch.float32)


def test_a_long_cell_repeats_few_pieces():
    lines = [f"h{i + 1} = layernorm(h{i} + x)" for i in range(60)]
    cell = stqla.parse("\n".join(["cell Long(x: H) -> h60", "h0 = h60[t-1]", *lines]))
    subject = Subject(cell, 24, 24)
    assert 0 < subject.source(target, torch.float32).count("define void @stqla_piece") < 60
    compare(subject, 5, 2)


def test_narrower_vectors(older_processor):
    for name in ("gru", "deltanet"):
        subject = Subject(stqla.load(name), 37, 37)
        compare(subject, 35, 5, torch.float32)
        compare(subject, 1, 2, torch.float32)  # so few rows that the matrices are not packed


def test_a_new_shape_compiles_nothing(monkeypatch):
    rnn = stqla.compile("tlstm", 128, 128)
    rnn(torch.randn(3, 2, 128))[0].sum().backward()
    monkeypatch.setattr(compiler, "build", None)
    for shape in [(1, 1), (64, 33), (301, 17)]:
        y, _ = rnn(torch.randn(*shape, 128))
        y.sum().backward()
        assert y.shape == (*shape, 128)
