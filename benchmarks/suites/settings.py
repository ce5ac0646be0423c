"""What a run covers."""

import re
import sys
from dataclasses import dataclass
from functools import cache
from math import ceil
from pathlib import Path

from stqla import catalog
from stqla.measure import Shape, Trial, race

SHAPES = [Shape(512, 8, 256), Shape(128, 16, 512), Shape(32, 32, 1024)]
MATRIX_SHAPES = [Shape(1024, 2, 256), Shape(256, 2, 1024)]
TINY = Shape(6, 2, 16)


@dataclass(frozen=True)
class Settings:
    cells: tuple[str, ...] = ()  # if any, only these
    shapes: tuple[Shape, ...] = ()  # if any, these in place of each suite's own
    seconds: float = 0.5  # of timing for each row, unless two rounds take longer
    thorough: bool = False
    tiny: bool = False  # tries the scripts at toy sizes, and measures nothing real

    def among(self, usual, rare=()):
        """The cells to run. The rare ones run when they are named, and in a thorough run."""
        if self.cells:
            return [cell for cell in (*usual, *rare) if cell in self.cells]
        return self.sample([*usual, *rare] if self.thorough else list(usual))

    def shapes_or(self, usual):
        return self.shapes or ([TINY] if self.tiny else usual)

    def sample(self, cases):
        return cases[:1] if self.tiny else cases


def model_sizes(name, width):
    """The sizes that a published model of this width would give a cell's other spaces."""
    head = min(width, 64 if width <= 512 else 128)
    if name in ("gla", "mlstm", "deltanet"):
        return {"K": head}
    if name in ("gla_heads", "deltanet_heads"):
        return {"G": width // head, "K": head, "V": head}
    if name == "mamba2":
        return {"G": max(1, 2 * width // 64), "N": head}
    narrow, wide = min(width, 64), min(width, 128)
    others = {
        "mamba": {"N": 16, "R": ceil(width / 16)},
        "gated_deltanet": {"G": ceil(2 * width / wide), "K": wide},
        "kda": {"G": ceil(2 * width / wide), "K": wide},
        "deltaproduct": {"K": wide, "N": 2},
        "rwkv7": {"K": narrow, "R": narrow, "Q": wide},
        "ttt_linear": {"K": narrow},
        "mamba2_grouped": {"G": 2, "P": narrow, "N": wide},
        "ltc": {"X": narrow, "H": narrow},
        "ealstm": {"X": 5, "S": 27},
        "mclstm": {"X": 31, "H": narrow},
        "kalman": {"X": 4, "H": min(width, 16)},
    }
    return others.get(name, {})


def trial_of(name, shape, **options):
    return Trial(find_cell(name), shape, model_sizes(name, shape.width), **options)


def timed(works, seconds):
    """The median seconds of each work, after a first call that compiles it."""
    for work in works.values():
        work()
    return race(works, seconds)


@cache
def _extras():
    """The file of each. It is parsed only when needed, as `compare.py` also runs older parsers."""
    files = (Path(__file__).with_name(name) for name in ("extra.cell", "recurrences.cell"))
    headers = re.compile(r"^cell (\w+)", re.MULTILINE)
    return {name: file for file in files for name in headers.findall(file.read_text("utf-8"))}


def cell_names():
    return [*catalog.names(), *_extras()]


@cache
def find_cell(name):
    """A catalog cell, or one of those that only the benchmarks need."""
    return catalog.load(_extras()[name], name) if name in _extras() else catalog.load(name)


def progress(*words):
    print(*words, file=sys.stderr, flush=True)
