"""Builds and runs a module's C in several ways, and compares it with the reference in float64."""

import copy
import re
import shutil
import subprocess
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

import stqla
from tests.cuda.host import require

HERE = Path(__file__).parent
STRICT = "-Wall -Wextra -Wshadow -Wdouble-promotion -pedantic -Werror"
SANITIZED = "-fsanitize=address,undefined -fno-sanitize-recover=all"
CALLS = (0, 1, 53, 0, 2, 7)  # The longest has a whole window, and steps left over.
STEPS = sum(CALLS)


class Build(NamedTuple):
    command: str
    emulator: str = ""

    def __str__(self):
        return self.command.partition(" --specs")[0]

    def compile(self, folder, *arguments):
        words = [*self.command.split(), *STRICT.split(), f"-I{folder}", *arguments]
        require(shutil.which(words[0]), words[0])
        execute(words, folder)

    def start(self, folder, program):
        words = [*self.emulator.split(), f"./{program}"]
        require(not self.emulator or shutil.which(words[0]), words[0])
        return execute(words, folder)


# GCC splits vectors that are wider than the machine's, and says that it passes them differently.
QUICK = Build("gcc -std=c99 -O0 -march=native")
NATIVE = Build("gcc -std=c99 -O3 -march=native")
CHECKED = Build(f"gcc -std=c99 -O0 -march=native {SANITIZED}")
WIDEST = Build(f"gcc -std=c99 -O0 -DSTQLA_LANES=16 -Wno-psabi {SANITIZED}")
PLAIN_CPLUSPLUS = Build("g++ -x c++ -std=c++11 -O1 -DSTQLA_LANES=1")
FAST_MATH = Build("gcc -O3 -march=native -ffast-math")
CLANG = Build("clang -std=c99 -O3 -march=native")
ARM = Build("aarch64-linux-gnu-gcc -std=c99 -O3 -static", "qemu-aarch64")
ARM_CLANG = Build("clang --target=aarch64-linux-gnu -std=c99 -O3 -static", "qemu-aarch64")
CORTEX_M4 = "arm-none-eabi-gcc -std=c99 -O2 -mcpu=cortex-m4 -mfloat-abi=hard"
# The board has its vectors at address 0, and its files are the host's, through semihosting.
BOARD = f"--specs=rdimon.specs -Wl,--section-start=.vectors=0 {HERE / 'board.c'}"
QEMU = "qemu-system-arm -nographic -semihosting -monitor none -serial none -M"
BARE_M4 = Build(f"{CORTEX_M4} {BOARD}", f"{QEMU} mps2-an386 -kernel")
BARE_M3 = Build(
    f"arm-none-eabi-gcc -std=c99 -Os -mcpu=cortex-m3 {BOARD}", f"{QEMU} mps2-an385 -kernel"
)


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def execute(words, folder):
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, f"{' '.join(map(str, words))}\n{done.stdout}{done.stderr}"
    return done.stdout


def stack_used(folder, build):
    """The frames of all the functions of `model.c`, added up."""
    build.compile(folder, "-c", "-fstack-usage", "model.c")
    return sum(int(line.split("\t")[1]) for line in (folder / "model.su").read_text().splitlines())


def stack_stated(folder):
    return int(re.search(r"MODEL_STACK_BYTES (\d+)", (folder / "model.h").read_text())[1])


def widths(rnn, layer, ports):
    return [prod(layer._binding.sizes[axis] for axis in axes) for axes in ports.values()]


def random_inputs(rnn, steps=STEPS):
    pairs = zip(rnn.cell.inputs, widths(rnn, rnn.l0, rnn.cell.inputs), strict=True)
    return [
        torch.randn(n) if name in rnn.cell.statics else torch.randn(steps, n) for name, n in pairs
    ]


def run(folder, rnn, xs, build, calls=CALLS, in_place=False):
    """The outputs of the files `model.c` and `model.h`, which are in the folder."""
    outputs = widths(rnn, rnn._layers()[-1], rnn.cell.outputs)
    ports = [(x.shape[-1], int(x.dim() == 1)) for x in xs] + [(width, 0) for width in outputs]
    case = f"""
        #define INPUTS {len(xs)}
        #define IN_PLACE {int(in_place)}
        #define ARGUMENTS {", ".join(f"p[{i}]" for i in range(len(ports)))}
        static const size_t calls[] = {{{", ".join(map(str, calls))}}};
        static const struct {{ size_t width; int is_static; }} ports[] = {{
            {", ".join(f"{{{width}, {static}}}" for width, static in ports)}}};\n"""
    (folder / "case.h").write_text(case)
    pieces = [[x] * len(calls) if x.dim() == 1 else x.split(calls) for x in xs]
    given = torch.cat([x.flatten() for call in zip(*pieces, strict=True) for x in call])
    given.float().numpy().tofile(folder / "inputs")
    build.compile(folder, HERE / "driver.c", "model.c", "-lm", "-o", "driver")
    build.start(folder, "driver")
    written = torch.from_numpy(np.fromfile(folder / "outputs", np.float32))
    parts = written.split([steps * width for steps in calls for width in outputs])
    return [torch.cat(parts[i :: len(outputs)]).view(-1, width) for i, width in enumerate(outputs)]


@torch.no_grad()
def expected(rnn, xs):
    twin = copy.deepcopy(rnn).double().eval()
    twin.backend, twin.flatten = "reference", True
    ys, _ = twin(tuple(x.double() for x in xs))
    return [y.float() for y in (ys if isinstance(ys, tuple) else [ys])]


def check(folder, rnn, *builds, xs=None, tolerance=3e-5, **options):
    xs = xs or random_inputs(rnn)
    stqla.to_c(rnn, folder / "model")
    for build in builds:
        for y, right in zip(run(folder, rnn, xs, build, **options), expected(rnn, xs), strict=True):
            scale = max(right.nan_to_num(0, 0, 0).abs().max(), 1)
            torch.testing.assert_close(y, right, rtol=0, atol=tolerance * scale, equal_nan=True)
