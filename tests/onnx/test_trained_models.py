"""Trained models, shipped: the example's, and the voice detector of the `silero-vad` package.

The detector is the Silero Team's (MIT licence), from `pip install --no-deps silero-vad`. The speech
is a LibriVox reading of Sense and Sensibility, from Debian's `pocketsphinx-testdata`. Set
STQLA_SPEECH to use another folder of 16 kHz recordings.
"""

import ctypes
import os
import re
import runpy
import subprocess
import sys
import wave
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import stqla
from tests.onnx.harness import session

SPEECH = Path(os.environ.get("STQLA_SPEECH", "/usr/share/pocketsphinx/test/data/librivox"))
RATE, FRAME, CONTEXT = 16_000, 512, 64  # A frame also sees the end of the one before.


def test_the_overdrive_example_learns_and_its_c_agrees(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["overdrive.py", "--updates", "60", "--notes", "2"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/overdrive.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert float(re.search(r"pedal: error (\S+)%", out)[1]) < 50
    assert float(re.search(r"difference (\S+)", out)[1]) < 1e-5
    assert "of real time" in out


@pytest.fixture(scope="module")
def silero():
    """The folder of its models. Importing the package would change PyTorch's threads."""
    if not (package := find_spec("silero_vad")):
        pytest.skip("silero-vad is not installed")
    return Path(package.origin).parent / "data"


@pytest.fixture(scope="module")
def frames():
    """(frames, samples) of the recordings, with a second of silence after each."""
    pieces = []
    for path in sorted(SPEECH.glob("*.wav")):
        with wave.open(str(path)) as file:
            assert file.getparams()[:3] == (1, 2, RATE)
            pieces += [np.frombuffer(file.readframes(-1), "<i2") / 32768, np.zeros(RATE)]
    if not pieces:
        pytest.skip(f"there are no recordings in {SPEECH}")
    samples = torch.tensor(np.concatenate([np.zeros(CONTEXT), *pieces]), dtype=torch.float32)
    return samples.unfold(0, CONTEXT + FRAME, FRAME).contiguous()


def frozen(rnn, features, folder):
    stream = stqla.freeze(rnn)
    return torch.cat([stream.step(frame[None]) for frame in features])


def as_c(rnn, features, folder):
    stqla.to_c(rnn, folder / "vad")
    (folder / "whole.c").write_text("""#include "vad.h"
        void whole(const float *x, float *h, size_t steps) {
            vad_state state;
            vad_reset(&state);
            vad_run(&state, x, h, steps);
        }""")
    command = "gcc -std=c99 -O3 -march=native -shared -fPIC vad.c whole.c -lm -o vad.so"
    subprocess.run(command.split(), cwd=folder, check=True)
    x, h = features.contiguous(), torch.empty(len(features), rnn.hidden_size)
    arguments = *(ctypes.c_void_p(each.data_ptr()) for each in (x, h)), ctypes.c_size_t(len(x))
    ctypes.CDLL(str(folder / "vad.so")).whole(*arguments)
    return h


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("shipped", [frozen, as_c])
@pytest.mark.parametrize("source", ["torch", "onnx"])
@torch.no_grad()
def test_sileros_lstm_gives_its_makers_outputs(source, shipped, silero, frames, tmp_path):
    """Their layers before and after the LSTM stay theirs."""
    model = torch.jit.load(silero / "silero_vad.jit").eval()
    parts = model._model
    if source == "torch":
        cell = nn.LSTMCell(128, 128)
        cell.load_state_dict(parts.decoder.rnn.state_dict())
        rnn = stqla.from_torch(cell)
        expected = torch.cat([model(frame[CONTEXT:], RATE) for frame in frames]).flatten()
    else:
        path, zeros = silero / "silero_vad_16k_sequence.onnx", np.zeros((1, 1, 128), np.float32)
        rnn = stqla.from_onnx(path)
        results = session(path).run(None, {"input": frames.numpy(), "h": zeros, "c": zeros})
        expected = torch.tensor(results[0]).flatten()
    features = parts.encoder(parts.run_extractors(frames))[..., 0]
    found = parts.decoder.decoder(shipped(rnn, features, tmp_path)[..., None]).flatten()
    assert (expected > 0.9).sum() > 100 < (expected < 0.1).sum()  # It hears speech and silence.
    assert_close(found, expected, rtol=0, atol=2e-5)
