"""Trains a small cell to imitate an overdrive pedal, writes it as C, builds that, and runs it.

    python examples/overdrive.py

It needs a C compiler, `cc` or $CC, and leaves amp.h, amp.c and a program in the folder `overdrive`.
"""

import argparse
import os
import subprocess
from pathlib import Path

import numpy as np
import torch

import stqla

RATE = 48_000
CLIP, WARM_UP = 1024, 128  # samples in a training clip, and at its start that the loss ignores

# A recurrent layer with one gate, between the sample that comes in and the one that goes out.
CELL = """
cell Amp(x: scalar) -> y: scalar
  param U, V: H -> H
  param a, c, b, out: H
  param drive: H = uniform(-4, 4)
  keep = sigmoid(a * x + U @ h[t-1] + c)
  h = keep * h[t-1] + (1 - keep) * tanh(drive * x + V @ h[t-1] + b)
  y = dot(out, h, H)
"""

# It filters its input in blocks of 64 samples, as a plug-in would, and reports the time taken.
MAIN = r"""
#include <stdio.h>
#include <time.h>
#include "amp.h"

enum { BLOCK = 64, MOST = 1 << 20 };
static float x[MOST], y[MOST];

int main(void) {
    size_t count = fread(x, sizeof *x, MOST, stdin);
    amp_state state;
    amp_reset(&state);
    clock_t start = clock();
    for (size_t at = 0; at < count; at += BLOCK)
        amp_run(&state, x + at, y + at, count - at < BLOCK ? count - at : BLOCK);
    fprintf(stderr, "%g", (double)(clock() - start) / CLOCKS_PER_SEC);
    return fwrite(y, sizeof *y, count, stdout) != count;
}
"""


def notes(samples, count):
    """Plucked notes of random pitch, loudness and tone, as (samples, count)."""
    time = torch.arange(samples)[:, None, None] / RATE
    harmonics = torch.arange(1, 9)
    pitches = 82 * 2 ** (3 * torch.rand(count, 1)) * harmonics
    levels = torch.rand(count, 1) * torch.randn(count, len(harmonics)) / harmonics / 2
    waves = torch.sin(2 * torch.pi * (pitches * time + torch.rand(levels.shape)))
    return (levels * torch.exp(-3 * harmonics * time) * waves).sum(-1)


def pedal(x):
    """The effect: a bass cut, a lopsided clipper whose bias sags with its output, a treble cut."""
    bass, bias, tone = np.zeros((3, x.shape[1]))
    y = np.empty(x.shape, np.float32)
    for t, sample in enumerate(x.numpy()):
        bass += 0.03 * (sample - bass)
        clipped = np.tanh(12 * (sample - bass) + 0.4 - bias) - np.tanh(0.4)
        bias += 0.02 * (np.abs(clipped) - bias)
        tone += 0.25 * (clipped - tone)
        y[t] = tone / 2
    return torch.from_numpy(y)


def error(y, target):
    """The energy of the error as a share of the signal's, which is this field's usual measure."""
    return (y - target).square().mean() / target.square().mean()


def train(updates):
    amp = stqla.compile(stqla.parse(CELL), hidden_size=16)
    x = notes(CLIP, 1024)
    y = pedal(x)
    optimiser = torch.optim.Adam(amp.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, total_steps=updates)
    for update in range(1, updates + 1):
        rows = torch.randint(x.shape[1], (16,))
        heard, _ = amp(x[:, rows, None])
        loss = error(heard[WARM_UP:, :, 0], y[WARM_UP:, rows])
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(amp.parameters(), 1)
        optimiser.step()
        schedule.step()
        if update % 500 == 0:
            print(f"update {update}: error {loss.item():.2%}")
    return amp


def build(amp, folder):
    folder.mkdir(exist_ok=True)
    stqla.to_c(amp, folder / "amp")
    (folder / "main.c").write_text(MAIN)
    flags = ["-std=c99", "-O3", "-march=native", "amp.c", "main.c", "-lm", "-o", "amp"]
    subprocess.run([os.environ.get("CC", "cc"), *flags], cwd=folder, check=True)
    return folder.resolve() / "amp"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=3000)
    parser.add_argument("--notes", type=int, default=16, choices=range(1, 81), metavar="1..80")
    options = parser.parse_args()
    torch.manual_seed(0)
    amp = train(options.updates)
    program = build(amp, Path("overdrive"))

    tune = notes(RATE // 4, options.notes).T.reshape(-1, 1)  # It was not trained on these.
    done = subprocess.run(program, input=tune.numpy().tobytes(), capture_output=True, check=True)
    from_c = torch.tensor(np.frombuffer(done.stdout, np.float32))[:, None]
    with torch.no_grad():
        from_torch, _ = amp(tune)
    print(f"C against the pedal: error {error(from_c, pedal(tune)):.2%}")
    print(f"C against PyTorch: largest difference {(from_c - from_torch).abs().max():.1e}")
    print(f"C takes {float(done.stderr) * RATE / len(tune):.2%} of real time at {RATE} Hz")


if __name__ == "__main__":
    main()
