"""Random cells: padding, resets and steps against solo runs of the emitted module."""

import pytest
import torch
from hypothesis import given, settings

import stqla
from stqla.targets.torch.printer import print_module
from stqla.testing import cells
from tests.nn.test_module_emit import check_against_compiled, run_source
from tests.nn.test_module_sequences import padded_with_nan
from tests.nn.zoo import close, cut, gradients, input_widths, join, loss


@settings(max_examples=15)
@given(cells(dropout=True))
def test_the_emitted_module_equals_the_reference(cell):
    check_against_compiled(cell, 3, 4)


@pytest.mark.slow
@settings(max_examples=6)
@given(cells(max_stages=2, stopgrad=False))
def test_padded_reset_and_stepped_rows_equal_their_solo_runs(cell):
    rnn = stqla.compile(cell, 3, 4, bidirectional=True).double()
    solo = run_source(print_module(cell, 3, 4, bidirectional=True))().double()
    solo.load_state_dict(rnn.state_dict())
    x = tuple(torch.randn(6, 2, width).double() for width in input_widths(rnn))
    reset = torch.zeros(6, 2, dtype=torch.bool)
    reset[2, 0] = True

    y, _ = rnn(padded_with_nan(x, [6, 4]), lengths=[6, 4], reset=reset)
    pieces = [(slice(2), slice(1)), (slice(2, 6), slice(1)), (slice(4), slice(1, 2))]
    alone = [solo(cut(x, *piece))[0] for piece in pieces]
    close([cut(y, *piece) for piece in pieces], alone)
    close(gradients(loss(y), rnn), gradients(loss(alone), solo))

    forward = stqla.compile(cell, 3, 4).double()
    with torch.no_grad():
        first, state = forward(cut(x, slice(3)))
        outputs = [first]
        for t in range(3, 6):
            y_t, state = forward.step(cut(x, t), state)
            outputs.append(cut(y_t, None))
        close((join(outputs), state), forward(x))
