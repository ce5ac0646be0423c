"""Matrix states whose lane axis comes first in the caller's memory."""

import pytest
import torch

import stqla
from tests.kernels.harness import Subject, compare
from tests.nn.zoo import close


@pytest.mark.parametrize(("name", "width"), [("gla", 50), ("s4d", 16)])
def test_a_state_is_transposed_on_its_way_in_and_out(name, width):
    """At the first width the last task is short, and the second cell has a complex state."""
    subject = Subject(stqla.load(name), 3 if name == "gla" else width, width)
    compare(subject, 3, 2)
    *given, state = subject.arguments(3, 2, torch.float64)
    close(subject([*given, None]), subject([*given, torch.zeros_like(state)]))
