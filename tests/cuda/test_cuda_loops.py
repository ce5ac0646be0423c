"""Dense loops in Triton, against the loop in float64. Each test runs on the host and any GPU.

On the host, Triton's interpreter takes the loop, and NVRTC's PTX the rest of the layer.
"""

import pytest

from stqla.runtime.cuda import forcing
from tests.cuda.cases import DTYPES
from tests.cuda.interpreter import interpreting
from tests.cuda.loops import OWN, loop
from tests.kernels.harness import compare

F32, F64, F16, BF16 = DTYPES
MASKED = {"lengths": True, "reset": True}
WAYS = ["whole", "steps"]
LOOPS = [
    *("lstm", "gru", "slstm", "lnlstm", "mut1", "cfc", "mclstm", "deeptransition", "scrn"),
    *("delay lines", "shared matrix", "linear loop", "products in sequence", "blocks"),
    *("packed gates", "shared matrices", "norm in a dense loop", "rsynaptic", *OWN),
]
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error:stqla runs")


@pytest.fixture
def launched(device, request):
    """The Triton kernels that the host has run."""
    if device == "cuda":
        yield None
        return
    driver = request.getfixturevalue("driver")
    driver.has_triton = driver.hurried = True

    def live():
        return [(each.data_ptr(), each.nbytes()) for each in driver.storages.values()]

    with interpreting(live, ordered=True) as names:
        yield names


def agree(subject, way, device, dtype=F32, steps=4, batch=3, reverse=False, chunk=None, **rest):
    with forcing(loops=way, chunk=chunk):
        compare(subject, steps, batch, dtype, reverse, device=device, **rest)


@slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", LOOPS)
def test_odd_sizes_with_lengths_and_resets_in_reverse(device, launched, name, way):
    agree(loop(name, 21, **MASKED), way, device, steps=9, batch=9, reverse=True)
    assert launched is None or launched
