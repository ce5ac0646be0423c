"""The text of a plain RNN, GRU or LSTM, with a matrix and a bias on each side of each gate.

The catalog's cells will not do for a converted model, whose biases and activations may vary.
"""

from collections.abc import Sequence

from stqla.catalog import parse
from stqla.ir.cell import Cell

DRAW = "uniform(-1 / sqrt(H), 1 / sqrt(H))"  # as PyTorch starts its weights


def gated_cell(name: str, gates: str, bias: bool, lines: Sequence[str], output: str = "H") -> Cell:
    """In `lines`, {i} stands for gate i's input side, and {hi} for its hidden side."""

    def declare(prefix: str, shape: str) -> str:
        return f"param {', '.join(prefix + gate for gate in gates)}: {shape} = {DRAW}"

    declared = [declare("Wi", "X -> H"), declare("Wh", f"{output} -> H")]
    declared += [declare("bi", "H"), declare("bh", "H")] if bias else []
    sides = {}
    for gate in gates:
        sides[gate] = f"Wi{gate} @ x" + f" + bi{gate}" * bias
        sides[f"h{gate}"] = f"Wh{gate} @ h[t-1]" + f" + bh{gate}" * bias
    header = f"cell {name}(x: X) -> h: {output}"
    return parse("\n  ".join([header, *declared, *(line.format(**sides) for line in lines)]))
