"""The public strategies reach the whole language, and their cells are tame."""

from itertools import product

import torch
from hypothesis import Phase, find, given, settings

import stqla
from stqla.primitives import PRIMITIVES
from stqla.testing import cells


def test_random_cells_cover_the_language():
    verdicts, kinds, ops = set(), set(), set()

    @settings(max_examples=200)
    @given(cells(dropout=True))
    def visit(cell):
        assert not cell.warnings
        assert stqla.parse(str(cell)) == cell
        report = stqla.check(cell)
        verdicts.add((report.consistent, report.separated))
        kinds.update(loop.kind for loop in report.loops)
        ops.update(node.op for node in cell.reads)

    visit()
    assert verdicts == set(product([False, True], repeat=2))
    assert kinds == {"affine", "pointwise", "dense"}
    # Hypothesis's draws shift with any edit to the source, so a rare operation gets more of them.
    search = settings(max_examples=2000, phases=[Phase.generate])
    for op in {name for name, r in PRIMITIVES.items() if r.public or r.symbol} - ops:
        find(cells(dropout=True), lambda c, op=op: op in [n.op for n in c.reads], settings=search)


@settings(max_examples=20)
@given(cells(dense=False, several_axes=False, several_ports=False))
def test_options_narrow_the_cells(cell):
    assert stqla.check(cell).separated
    assert len(cell.inputs) == len(cell.outputs) == 1
    assert all(len(node.axes) <= 1 for node in cell.reads)


@settings(max_examples=20)
@given(cells(several_ports=False))
def test_random_cells_are_tame(cell):
    torch.manual_seed(0)
    rnn = stqla.compile(cell, 3, 5, backend="reference")
    x = torch.randn(70, 2, 3)
    single = rnn(x)[0]
    torch.testing.assert_close(single.double(), rnn.double()(x.double())[0], rtol=1e-4, atol=1e-4)
