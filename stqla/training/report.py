"""What a run leaves for people to read: its scores, a table, and the learning curves."""

import io
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stqla.storage import write_atomically
from stqla.training.folders import CURVE, METRICS

Metrics = dict[str, Any]

FEW_POINTS = 3  # A curve with more leaves out the untrained loss, which would squash the rest.


def scores(split: str, loss: float | None) -> dict[str, float | None]:
    """A cross-entropy in nats, in bits and as a perplexity. JSON has no NaN or infinity."""
    names = (f"{split}_loss", f"{split}_bits_per_token", f"{split}_perplexity")
    if loss is None or not math.isfinite(loss):
        return dict.fromkeys(names)
    perplexity = math.exp(loss) if loss < math.log(sys.float_info.max) else None
    return dict(zip(names, (loss, loss / math.log(2), perplexity), strict=True))


def table(runs: Sequence[Metrics]) -> str:
    """In Markdown, with its columns aligned so that it also reads in a terminal."""
    columns = {
        "parameters": ("parameters", ","),
        "validation loss": ("validation_loss", ".4f"),
        "test loss": ("test_loss", ".4f"),
        "bits/token": ("test_bits_per_token", ".4f"),
        "perplexity": ("test_perplexity", ",.2f"),
        "seconds": ("seconds", ".1f"),
        "tokens/s": ("tokens_per_second", ",.0f"),
    }
    rows = [["cell", "width", *columns]]
    for run in runs:
        figures = [
            "diverged" if run[key] is None else format(run[key], style)
            for key, style in columns.values()
        ]
        rows.append([run["cell"], str(run["settings"]["width"]), *figures])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def save(folder: Path, metrics: Metrics) -> None:
    write_atomically(folder / METRICS, json.dumps(metrics, indent=2).encode() + b"\n")
    write_atomically(folder / CURVE, _plot(metrics.get("runs", [metrics])))


def _plot(runs: Sequence[Metrics]) -> bytes:
    from matplotlib.figure import Figure  # It is slow to import, and sampling does not need it.

    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, clock in zip(panels, ("step", "seconds"), strict=True):
        for index, run in enumerate(runs):
            points = run["history"][1:] if len(run["history"]) > FEW_POINTS else run["history"]
            times = [point[clock] for point in points]
            for split, style in (("validation", ".-"), ("train", ":")):
                losses = [point[f"{split}_loss"] for point in points]
                panel.plot(times, losses, style, color=f"C{index}", label=f"{run['cell']}, {split}")
        panel.set_xlabel(clock)
        panel.set_xlim(left=0)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel(f"nats per {runs[0]['unit']}")
    panels[1].legend()
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    return picture.getvalue()
