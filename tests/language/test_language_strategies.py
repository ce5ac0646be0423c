"""The public strategies reach the whole language, their cells are tame, and their pairs agree."""

import re
from contextlib import suppress
from itertools import product

import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample
from torch.utils._pytree import tree_map

import stqla
from stqla.analysis import verify
from stqla.display.dataflow import dataflow
from stqla.primitives import PRIMITIVES
from stqla.testing import cells, pairs, sources
from tests.nn.test_module_emit import at_step, check_against_compiled, random_inputs
from tests.nn.zoo import close, gradients, loss

EVERYTHING = {"statics": True, "dropout": True, "noise": True}
NODES = "reshape join piece at window noise identity index grad"
WORDS = "def use iterate assume static complex per"


def quick_and_slow(quick, slow):
    """Gives a test its number of `examples`, and repeats it with more among the slow tests."""
    return pytest.mark.parametrize("examples", [quick, pytest.param(slow, marks=pytest.mark.slow)])


def build(cell, hidden_size=4):
    return stqla.compile(cell, 3, hidden_size, backend="reference", dtype=torch.float64).eval()


def features(cell):
    found = {node.op for node in cell.reads} | set(re.findall(r"\w+", cell.text))
    for node in cell.reads:
        if node.op == "matmul":
            source, _ = cell.params[node.name].ends(node.transposed)
            found |= {"shared matrix"} if len(node.operands[0].axes) > len(source) else set()
            found |= {"matrix expression"} if node.weights.operands else set()
    return found | ({"instance"} if any("." in name for name in cell.params) else set())


@pytest.mark.slow
def test_random_cells_cover_the_language():
    verdicts, kinds, seen = set(), set(), set()

    @settings(max_examples=100)
    @given(cells(**EVERYTHING))
    def visit(cell):
        assert not cell.warnings
        assert stqla.parse(str(cell)) == cell
        report = stqla.check(cell)
        verdicts.add((report.consistent, report.separated))
        kinds.update(loop.kind for loop in report.loops)
        seen.update(features(cell))

    visit()
    assert verdicts == set(product([False, True], repeat=2))
    assert kinds == {"affine", "pointwise", "dense"}
    wanted = {name for name, record in PRIMITIVES.items() if record.public or record.symbol}
    wanted |= {*NODES.split(), *WORDS.split(), "shared matrix", "matrix expression", "instance"}

    def completes(cell):
        seen.update(features(cell))
        return wanted <= seen

    # Hypothesis's draws shift with any edit to the source, so a rare feature gets more of them.
    search = settings(max_examples=3000, phases=[Phase.generate])
    with suppress(NoSuchExample):
        find(cells(**EVERYTHING), completes, settings=search)
    assert not wanted - seen


@quick_and_slow(20, 300)
def test_options_narrow_the_cells(examples):
    @settings(max_examples=examples)
    @given(
        cells(dense=False, several_axes=False, several_ports=False, complex=False, stopgrad=False)
    )
    def visit(cell):
        assert stqla.check(cell).separated
        assert len(cell.inputs) == len(cell.outputs) == 1 and not cell.statics
        assert all(len(node.axes) <= 1 and not node.complex for node in cell.reads)
        assert not features(cell) & {"stopgrad", "surrogate", "dropout", "locked_dropout", "noise"}

    visit()


@quick_and_slow(15, 300)
def test_random_cells_are_tame(examples):
    @settings(max_examples=examples)
    @given(cells(statics=True), st.sampled_from([5, 1, 40]))
    def visit(cell, hidden_size):
        torch.manual_seed(0)
        rnn = build(cell, hidden_size).float()
        x = tree_map(torch.Tensor.float, random_inputs(rnn, 70, 2))
        single = tree_map(torch.Tensor.double, rnn(x)[0])
        double = rnn.double()(tree_map(torch.Tensor.double, x))[0]
        torch.testing.assert_close(single, double, rtol=1e-4, atol=1e-4)

    visit()


@quick_and_slow(2, 200)
def test_random_cells_run_and_can_be_shown_with_every_option(examples):
    @settings(max_examples=examples)
    @given(cells(**EVERYTHING), st.sampled_from([4, 1, 17]))
    def visit(cell, hidden_size):
        check_against_compiled(cell, 3, hidden_size)
        check_against_compiled(cell, 3, hidden_size, backend="auto")
        assert stqla.parse(str(cell)) == cell
        report = stqla.check(cell)
        verify(cell, report.proof or report.refutation)
        assert report.explain().startswith(str(report).splitlines()[0])
        assert report.latex().count("{") == report.latex().count("}")
        assert len(dataflow(report).boxes) >= len(cell.traced)

    visit()


@quick_and_slow(30, 500)
def test_a_packed_spelling_equals_its_written_out_form(examples):
    def run(rnn, x):
        y, _ = rnn(x)
        slopes = gradients(loss(y, x), rnn, x)
        names = [name for name, _ in rnn.l0.named_parameters()]
        return y, slopes[len(names) :], dict(zip(names, slopes, strict=False))

    @settings(max_examples=examples)
    @given(pairs(statics=True))
    def visit(pair):
        assert pair.packed != pair.written
        packed, written = build(pair.packed), build(pair.written)
        written.l0.load_state_dict(pair.unpack(packed.l0.state_dict(), 3, 4))
        x = tuple(each.requires_grad_() for each in random_inputs(packed, 5, 2))
        *found, slopes = run(packed, x)
        close((*found, pair.unpack(slopes, 3, 4)), run(written, x))
        first, second = stqla.check(pair.packed), stqla.check(pair.written)
        assert (first.consistent, first.separated) == (second.consistent, second.separated)

    visit()


@pytest.mark.slow
@settings(max_examples=1000)
@given(sources(max_stages=4))
def test_every_source_is_a_cell(text):
    assert stqla.parse(text).outputs


def test_pairs_refuse_randomness():
    with pytest.raises(ValueError, match="no dropout or noise"):
        find(pairs(noise=True), bool)


@quick_and_slow(10, 300)
def test_grad_is_the_gradient_that_pytorch_finds_within_a_step(examples):
    @settings(max_examples=examples)
    @given(cells(max_stages=2))
    def visit(cell):
        y = next(iter(cell.outputs))
        text = re.sub(r"(cell Random.*)", rf"\1, slope: X\n slope = grad(sin({y}), x)", cell.text)
        rnn = build(stqla.parse(text))
        x = random_inputs(rnn, 4, 2)
        with torch.no_grad():
            _, state = rnn(x)
        now = [each.requires_grad_() for each in at_step(rnn, x, 0)]
        ys, _ = rnn.step(now, state)
        close(ys[-1], gradients(ys[0].sin().sum() + 0 * now[0].sum(), rnn, now[0])[-1])

    visit()
