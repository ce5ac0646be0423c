import re

import pytest
import torch

from stqla.cli import main
from stqla.runtime import gradients

QUICK = ["--shape", "5", "2", "8", "--seconds", "0"]
AWKWARD = """
cell Awkward(dt: scalar, x: X, q: K) -> y: H, total: scalar
  size K = 3
  param W
  S = exp(-dt) * S[t-1] + outer(q, dropout(W @ x, 0.5)) * log(dt)
  y = sum(S * q, K)
  total = sum(y)
"""


@pytest.fixture(autouse=True)
def no_glibc(monkeypatch):
    """As on Windows and macOS. It also leaves this process's allocator as it is."""
    monkeypatch.setattr("platform.libc_ver", lambda: ("", ""))


def bench(capsys, *words):
    code = main(["bench", *map(str, words), *QUICK])
    return code, *capsys.readouterr()


def errors(out):
    return [float(re.search(rf"{name} +(\S+)", out)[1]) for name in ("  values", "  gradients")]


def test_reports_the_verdict_the_errors_and_three_times(capsys):
    code, out, _ = bench(capsys, "trnn", "--device", "cpu")
    assert code == 0
    assert "TRNN is strong; loops: affine" in out and "cpu kernels" in out
    assert all(0 < error < 1e-5 for error in errors(out))
    for name in "stqla TRNN", "nn.LSTM", "plain PyTorch loop":
        assert re.search(rf"{name} +[\d.]+ +[\d.]+x", out)
    assert "page faults" in out and "nn.LSTM in" not in out


def test_half_precision_on_the_cpu_also_meets_an_lstm_in_float32(capsys):
    code, out, _ = bench(capsys, "trnn", "--device", "cpu", "--dtype", "bfloat16")
    assert code == 0 and re.search(r"nn.LSTM in float32 +[\d.]+ +[\d.]+x", out)


def test_takes_scalars_several_inputs_matrix_states_and_dropout(capsys, tmp_path):
    (path := tmp_path / "awkward.cell").write_text(AWKWARD)
    code, out, _ = bench(capsys, path, "--size", "X=5", "--dtype", "float64")
    assert code == 0
    assert "X = 5" in out and "K = 3" in out and "not finite" not in out
    assert max(errors(out)) < 1e-12


def test_fails_on_a_slightly_wrong_gradient(capsys, monkeypatch):
    backward = gradients.by_kernels

    def wrong(*args, **kwargs):
        first, *rest = backward(*args, **kwargs)
        return [first * 1.001, *rest]

    monkeypatch.setattr(gradients, "by_kernels", wrong)
    code, out, _ = bench(capsys, "trnn")
    assert code == 1
    assert re.search(r"values.*ok", out) and re.search(r"gradients.*TOO LARGE", out)


@pytest.mark.parametrize(
    "words, cause",
    [
        (["trnm"], "neither a file nor a cell"),
        (["trnn", "--device", "abacus"], "no device 'abacus'"),
        (["trnn", "--size", "Q=3"], "no space `Q`"),
    ],
)
def test_names_the_cause_of_bad_input(capsys, words, cause):
    code, _, err = bench(capsys, *words)
    assert code == 2 and cause in err


@pytest.mark.parametrize("words", [["--threads", "0"], ["--size", "N"], ["--size", "N=-1"]])
def test_refuses_bad_numbers(capsys, words):
    with pytest.raises(SystemExit):
        bench(capsys, "trnn", *words)
    assert "expected" in capsys.readouterr().err


@pytest.mark.gpu
def test_prefers_the_gpu(capsys):
    code, out, _ = bench(capsys, "trnn")
    assert code == 0 and torch.cuda.get_device_name() in out


@pytest.mark.parametrize("shape", [(10**6, 10**6, 8), (1, 1, 10**7), (2**31 - 1,) * 3])
def test_a_huge_bench_is_refused(capsys, shape):
    assert main(["bench", "tlstm", "--shape", *map(str, shape)]) == 2
    assert "not enough memory" in capsys.readouterr().err


@pytest.mark.parametrize("size", [2**28, 2**31 - 1])  # too large to allocate, and to count
def test_an_allocation_that_fails_is_a_message_too(capsys, monkeypatch, size):
    monkeypatch.setattr("stqla.cli.bench.require_memory", lambda *_: None)
    assert main(["bench", "tlstm", "--shape", str(size), str(size), "4"]) == 2
    assert "not enough memory" in capsys.readouterr().err
