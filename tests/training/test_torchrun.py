import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import stqla
from tests.training.runs import SMALL, assert_same_run, metrics, saved

# The learned initial state takes part in some steps and not in others.
CELL = """
cell Learned(x) -> h
  param W, V, b
  param start: H
  init h = start
  f = sigmoid(V @ x[t-1] + b)
  h = f * h[t-1] + (1 - f) * W @ x
"""

# The second process alone gets Ctrl-C in the first attempt, and both must stop.
WORKER = """
import os, signal, sys
from stqla.cli import main
from stqla.training import learner, report, team

advance = learner.Learner.advance

def advance_and_stop(self):
    if self.step == 6 and self.team.rank == 1:
        signal.raise_signal(signal.SIGINT)
    return advance(self)

report._plot = lambda runs: b""
learner.Learner.advance = advance_and_stop
with team.assemble("cpu"):
    assert main(sys.argv[1:]) == 130
    assert main(sys.argv[1:]) == 2
    sys.exit(main([*sys.argv[1:], "--resume"]))
"""


@pytest.mark.slow
@pytest.mark.usefixtures("no_plots")
def test_two_processes_stopped_and_resumed_equal_one(command, text, tmp_path):
    (tmp_path / "learned.cell").write_text(CELL)
    (tmp_path / "worker.py").write_text(WORKER)
    options = [*SMALL, "--window", 64, "--steps", 24, "--validate-every", 5, "--out"]
    train = ["train", tmp_path / "learned.cell", text, text, text, *options]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", tmp_path / "worker.py"]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(stqla.__file__).parents[1]),
    }
    result = subprocess.run(
        list(map(str, [*torchrun, *train, tmp_path / "two"])),
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("test loss") == 1
    assert result.stderr.count("holds an earlier run") == 2
    assert metrics(tmp_path / "two")["processes"] == 2
    assert len(saved(tmp_path / "two")["progress"]["learner"]["state"]["l0.h"]) == 4
    command(*train, tmp_path / "one")
    assert_same_run(tmp_path / "one", tmp_path / "two", tolerance=1e-5)
