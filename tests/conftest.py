import gc
import os
import tempfile
import zlib

# Idle threads sleep, since tests run more of them than there are cores. OpenMP reads this on load.
os.environ["OMP_WAIT_POLICY"] = "passive"

import pytest
import torch
from hypothesis import HealthCheck, settings

from stqla.targets.cpu import threads

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Compiling makes many small objects, and each full collection walks all of PyTorch's as well.
gc.set_threshold(50_000)

# Workers that each spin on every core would only slow one another down.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_configure(config):
    """One fresh cache for the whole run. Its workers and subprocesses inherit the variable."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="stqla-cache-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["STQLA_CACHE_DIR"] = folder.name


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def three_threads(monkeypatch):
    """Even small calls are shared among threads: by rows if the batch allows, or else by passes."""
    monkeypatch.setattr(threads, "MEETING_COST", 1)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def threads_in_half_the_tests(request):
    """Which half depends only on the tests' names, so a failure repeats."""
    folder, name = request.path.parent.name, request.node.name
    if folder in ("catalog", "kernels", "nn") and zlib.crc32(name.encode()) % 2:
        request.getfixturevalue("three_threads")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
