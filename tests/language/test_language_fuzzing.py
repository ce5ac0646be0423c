"""Damaged text gives a cell or a `CellError`, within a cap on time and memory."""

import subprocess
import sys
from pathlib import Path

import pytest

import stqla


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.parametrize("count", [200, pytest.param(10_000, marks=pytest.mark.slow)])
def test_only_cell_errors_come_out(count):
    command = [sys.executable, "-m", "tests.language.fuzzing", "0", str(count)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.endswith(" 0 faults\n"), done.stdout + done.stderr
    cells = int(done.stdout.split()[2])
    assert count / 20 < cells < count / 2


def test_a_bound_is_checked_when_every_equation_is_faulty():
    with pytest.raises(stqla.CellError, match="never closed"):
        stqla.parse("cell C(x) -> y\nassume x <= -1\ny = (")
