import re

import pytest
import torch

import stqla
from stqla import catalog
from stqla.targets.cuda import target
from stqla.targets.cuda.nvrtc import compile_for
from stqla.targets.cuda.printer import PRELUDE, STORE_FIELDS
from tests.catalog.trials import PORTED
from tests.cuda.host import require_nvrtc
from tests.kernels.harness import Subject

CAPABILITIES = [75, 80, 90]
DTYPES = [torch.float32, torch.bfloat16, torch.float32, torch.float16]
SLOW = [pytest.mark.slow]
SAMPLE = ["tlstm", "sru", "lnlstm", "gla", "mamba", "mingru"]
# The slow tests compile the small cells for every architecture. The others give a few one each.
CASES = [
    pytest.param(name, capability, DTYPES[(i + j) % 4], marks=SLOW * (name not in SAMPLE[j::3]))
    for i, name in enumerate(name for name in catalog.names() if name not in PORTED)
    for j, capability in enumerate(CAPABILITIES)
] + [
    pytest.param(name, CAPABILITIES[i % 3], DTYPES[i % 4], marks=SLOW)
    for i, name in enumerate(PORTED)
]
# Where a width of 320 is not allowed, or means a matrix of that side in every row.
WIDTHS = {"hbv": (3, 16), "kalman": (4, 8), "ltc": (32, 32), "mclstm": (32, 64)}
WIDTHS["mamba2_grouped"] = 64, 64  # NVRTC is very slow on its many narrow heads at 320.


@pytest.fixture(autouse=True)
def version():
    return require_nvrtc()


def source(name, dtype, **options):
    return Subject(stqla.load(name), *WIDTHS.get(name, (320, 320)), **options).source(target, dtype)


@pytest.mark.parametrize(("name", "capability", "dtype"), CASES, ids=str)
def test_the_catalog_compiles_with_no_spills(name, capability, dtype, version):
    text = source(name, dtype)
    fresh = ["--no-cache"] * (version >= (12, 9))  # What comes from the cache has no log.
    image, log = compile_for(text, capability, "--ptxas-options=--verbose", *fresh)
    assert image.startswith(b"\x7fELF")
    spills = re.findall(r"(\d+) bytes spill stores", log)
    assert len(spills) >= text.count("__global__") and set(spills) == {"0"}, log


def test_a_device_that_nvrtc_does_not_know_gets_ptx():
    ptx = compile_for(source("mingru", torch.bfloat16), 999)[0].decode()
    assert ptx.endswith("\0") and ".entry forward_sweep" in ptx
    # Loads are of two elements, the cache is asked early, and nothing is atomic.
    assert re.search(r"ld\.global\.[bu]32", ptx) and "cvt.rn.bf16x2.f32" in ptx
    assert "prefetch.global.L2" in ptx and not re.search(r"\b(atom|red)\.", ptx)


def test_double_precision_and_the_fields_kernel_compile():
    assert compile_for(source("tmr", torch.float64, reset=True), 90)[0]
    assert compile_for(PRELUDE + STORE_FIELDS, 90)[0]


def test_errors_carry_the_log():
    with pytest.raises(RuntimeError, match=r"NVRTC_ERROR_COMPILATION(.|\n)*nonsense"):
        compile_for("nonsense", 90)
    with pytest.raises(RuntimeError, match=r"too new for compute capability 3\.0"):
        compile_for(PRELUDE, 30)
