"""How a frozen matrix lies in memory, in each format, and how a tile of its product is computed.

A matrix is cut into *panels* of a few vectors of its rows. A panel holds its first column, then its
second, and so on, so a product reads it straight through. Each entry of a result is summed in the
same order in any tile, so it does not depend on how many rows are taken at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import ClassVar

import numpy as np

from stqla.codegen.kernel import Array, Kernel, Operand, Reg
from stqla.schedule.memory import CACHE_LINE
from stqla.targets.cpu.frozen.fields import WORD
from stqla.targets.cpu.frozen.instructions import (
    ByteDot,
    bfloat16_pair,
    byte_dot,
    largest_size,
    neighbours,
    store_low_bytes,
)
from stqla.targets.cpu.processor import Processor
from stqla.targets.rounding import LEVELS, Format, bfloat16_bits, quantised

TALLEST = 6  # rows of operands in a tile
GROUP = 64  # entries of an operand that share a scale in int8, at most
# A float32 near this holds a whole number in its lowest bits, where integers can add to it.
MAGIC = 1.5 * 2**23
TINY = 1e-30  # the least scale of a group, whose reciprocal must be finite


@dataclass(frozen=True)
class FrozenMatrix:
    """The layout of one in float32, from which the other formats differ.

    A panel is made of *lines*, each of which holds one column here.
    """

    height: int
    depth: int  # its columns
    processor: Processor
    format: ClassVar[Format] = "float32"

    @property
    def lanes(self) -> int:
        return self.processor.vector_bytes // WORD

    @property
    def vectors(self) -> int:
        """Across a panel. Each takes a register for each row of a tile, and one for its weights."""
        return self.processor.vector_registers // (TALLEST + 2)

    @property
    def tallest(self) -> int:
        """The most operands that a tile takes at once."""
        return TALLEST

    @property
    def panel(self) -> int:
        """The rows in a panel."""
        return self.vectors * self.lanes

    @property
    def panel_bytes(self) -> int:
        return self.depth * self.panel * WORD

    @property
    def nbytes(self) -> int:
        return -(-self.height // self.panel) * self.panel_bytes

    def pack(self, matrix: np.ndarray) -> np.ndarray:
        return self._panels(matrix).swapaxes(1, 2)

    def multiply(self, k: Kernel, operands: Sequence[Reg], panels: Reg, sums: Array) -> None:
        """Adds to the sums, row by row, the products of some operands and consecutive panels."""
        vectors = sums.size // len(operands)
        with k.loop(0, self.depth) as column:
            weights = self._weights(k, panels, column, vectors, len(operands))
            for i, operand in enumerate(operands):
                entry = k.load(operand, column, "f32")
                for j in range(vectors):
                    sums[i * vectors + j] = k.fma(entry, weights[j], sums[i * vectors + j])

    def _weights(self, k: Kernel, panels: Reg, column: Reg, vectors: int, rows: int) -> list[Reg]:
        return self._line(k, panels, column, vectors, self.vectors, rows)

    def _line(
        self, k: Kernel, panels: Reg, line: Operand, count: int, each: int, rows: int
    ) -> list[Reg]:
        """Loads `count` vectors from one line of consecutive panels, which have `each` in a line.

        A tile that has the most `rows` of operands has time to fetch the next panel meanwhile.
        """
        start, loaded = panels + line * (each * self.lanes * WORD), []
        for panel, vector in (divmod(j, each) for j in range(count)):
            offset = panel * self.panel_bytes + vector * self.lanes * WORD
            loaded.append(k.load(start, offset // WORD, "f32", 1))
            if rows == self.tallest and vector * self.lanes * WORD % CACHE_LINE == 0:
                k.do("prefetch", [start + (offset + self.panel_bytes), 2])
        return loaded

    def _panels(self, matrix: np.ndarray, depth: int = 0) -> np.ndarray:
        """As (panel, row, column), filled up with zeros."""
        padding = (0, -self.height % self.panel), (0, max(depth - matrix.shape[1], 0))
        padded = np.pad(matrix, padding)
        return padded.reshape(-1, self.panel, padded.shape[1])


class Bfloat16Matrix(FrozenMatrix):
    """Two vectors share the lanes of one, so that each is widened by a single instruction."""

    format = "bfloat16"

    @property
    def panel_bytes(self) -> int:
        return super().panel_bytes // 2

    def pack(self, matrix: np.ndarray) -> np.ndarray:
        pairs = (-1, self.vectors // 2, 2, self.lanes, self.depth)
        return self._panels(bfloat16_bits(matrix)).reshape(pairs).transpose(0, 4, 1, 3, 2)

    def _weights(self, k: Kernel, panels: Reg, column: Reg, vectors: int, rows: int) -> list[Reg]:
        pairs = self._line(k, panels, column, -(-vectors // 2), self.vectors // 2, rows)
        return [half for pair in pairs for half in bfloat16_pair(k, pair)]


class Int8Matrix(FrozenMatrix):
    """A lane holds four columns of codes, and the last line of a panel has the rows' scales.

    Its operands are quantised too, in groups of entries. Each group is stored as its codes, its
    scale, and the number from which its sums start. That takes out the weights' offset.
    """

    format = "int8"

    @cached_property
    def dot(self) -> ByteDot:
        return byte_dot(self.processor)

    @property
    def lanes(self) -> int:
        return self.dot.lanes

    @property
    def tallest(self) -> int:
        """With few registers it is less, since the bytes' products need some of their own."""
        return TALLEST if self.vectors > 2 else 4

    @property
    def groups(self) -> int:
        return -(-self.depth // GROUP)

    @property
    def group_words(self) -> int:
        """The words that a group's codes take. All groups are the same whole number of vectors."""
        return -(-self.depth // (self.groups * self.lanes)) * self.lanes // WORD

    @property
    def operand_words(self) -> int:
        return self.groups * (self.group_words + 2)

    @property
    def panel_bytes(self) -> int:
        return (self.groups * self.group_words + 1) * self.panel * WORD

    def pack(self, matrix: np.ndarray) -> np.ndarray:
        codes, scales = quantised(matrix)
        codes = self._panels(codes, self.groups * self.group_words * WORD).view(np.uint8)
        words = (codes + np.uint8(self.dot.offset)).view(np.uint32)
        return np.dstack([words, self._panels(scales[:, None]).view(np.uint32)]).swapaxes(1, 2)

    def quantise(self, k: Kernel, source: Reg, operand: Reg) -> None:
        """Writes a row of float32 as an operand. A NaN or an infinity ends up in a scale.

        Where products can saturate, the scale also keeps the sum of each two neighbouring codes
        within the range of one, which prevents that.
        """
        size = self.group_words * WORD
        is_even = size * self.groups == self.depth
        with k.loop(0, self.groups) as group:
            starts = [group * size + i for i in range(0, size, self.lanes)]
            xs = [k.load(source, i, "f32", 1, None if is_even else self.depth - i) for i in starts]
            pairs = [x + neighbours(k, x) for x in xs if self.dot.saturates]
            scale = largest_size(k, xs + pairs) * (1 / LEVELS) + TINY
            codes = [k.fma(x, 1.0 / scale, MAGIC) for x in xs]
            at = operand + group * ((self.group_words + 2) * WORD)
            for i, each in enumerate(codes):
                store_low_bytes(k, each, at + i * self.lanes)
            start: Operand = MAGIC
            if self.dot.offset:
                total = k.reduce("add", reduce(k.add, [each - MAGIC for each in codes]))
                start -= total * self.dot.offset
            k.store(scale, at, self.group_words, "f32")
            k.store(start, at, self.group_words + 1, "f32")

    def multiply(self, k: Kernel, operands: Sequence[Reg], panels: Reg, sums: Array) -> None:
        rows, words = len(operands), self.group_words
        vectors, exact = sums.size // rows, k.array(sums.size, vector=True)
        cells = [(i * vectors + j, i, j) for i in range(rows) for j in range(vectors)]
        with k.loop(0, self.groups) as group:
            own = [operand + group * ((words + 2) * WORD) for operand in operands]
            for n, i, _ in cells:
                exact[n] = k.load(own[i], words + 1, "f32")
            with k.loop(0, words) as word:
                weights = self._line(k, panels, group * words + word, vectors, self.vectors, rows)
                for n, i, j in cells:
                    codes = k.load(own[i], word, "f32")
                    exact[n] = self.dot(k, exact[n], weights[j], codes)
            for n, i, _ in cells:
                sums[n] = k.fma(exact[n] - MAGIC, k.load(own[i], words, "f32"), sums[n])
        scales = self._line(k, panels, self.groups * words, vectors, self.vectors, 0)
        for n, _, j in cells:
            sums[n] = sums[n] * scales[j]


MATRICES = {kind.format: kind for kind in (FrozenMatrix, Bfloat16Matrix, Int8Matrix)}
