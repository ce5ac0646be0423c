"""What each release stored still opens, and gives the values and gradients that it gave."""

import io
import lzma
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.stored.write_fixtures import RELEASES, evaluate

FOLDER = Path(__file__).parent / "released"


def read(file):
    return io.BytesIO(lzma.decompress((FOLDER / file).read_bytes()))


RESULTS = {release: torch.load(read(f"{release}/results.pt.xz")) for release in RELEASES}
CASES = {f"{r}/{file}": case for r in RELEASES for file, case in RESULTS[r]["cases"].items()}


def check(module, file):
    case = CASES[file]
    # Another order of rounding moves a result by a few units in the last place of the largest.
    tolerance = 2e-2 if "bfloat16" in file else 2e-5
    found = evaluate(module, case["x"], case["options"])
    assert_close(found, case["expected"], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("file", [file for file in CASES if file.endswith(".pt.xz")])
def test_a_pickled_module(file):
    check(torch.load(read(file), weights_only=False), file)


def test_a_pickled_module_goes_on_stepping():
    file = "0.1.0/stepped.pt.xz"
    rnn, case = torch.load(read(file), weights_only=False), CASES[file]
    state = case["options"]["state"]
    for x_t, expected in zip(case["x"], case["expected"]["output"], strict=True):
        y_t, state = rnn.step(x_t, state)
        assert_close(y_t, expected)
    assert_close(state, case["expected"]["state"])


@pytest.mark.skipif(
    any(torch.__version__ < each["torch"].partition("+")[0] for each in RESULTS.values()),
    reason="PyTorch does not promise to read a program that a later version exported",
)
@pytest.mark.parametrize("file", [file for file in CASES if file.endswith(".pt2.xz")])
def test_an_exported_program(file):
    check(torch.export.load(read(file)).module(), file)
