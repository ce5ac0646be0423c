"""Puts results into the manual, between the lines `<!-- NAME -->` and `<!-- end -->`."""

import re
import textwrap

from .rivals import mean_speed_up
from .tables import markdown

PAGES = ("README.md", "docs/performance.md", "docs/c.md")
HEADLINE = (
    "Against the fastest peer for the same cell, a forward and backward pass runs at {lstm} the "
    "speed for LSTM, {gru} for GRU, {strong} for strong cells such as T-LSTM and minGRU, and "
    "{matrix} for matrix states such as Mamba's. These are geometric means at widths from 256 to "
    "1,024 on {threads} CPU threads. Single cases range from {worst} to {best}."
)


def headline(tables, threads):
    """The README's sentence, or None unless every row of its means has run with a peer."""
    if not {"dense", "strong", "matrix"} <= tables.keys():
        return None
    dense, groups = tables["dense"].rows, {name: tables[name].rows for name in ("strong", "matrix")}
    every = [row for rows in (dense, *groups.values()) for row in rows]
    groups |= {cell: [row for row in dense if row["cell"] == cell] for cell in ("lstm", "gru")}
    figures = {key: mean_speed_up(rows) for key, rows in groups.items()}
    if None in figures.values():
        return None
    ratios = [row["speed-up"] for row in every if "speed-up" in row]
    figures |= {"worst": min(ratios), "best": max(ratios)}
    shown = {key: f"{ratio:.1f}×" for key, ratio in figures.items()}
    return textwrap.fill(HEADLINE.format(threads=threads, **shown), 100)


def fill(page, blocks):
    """Replaces each of the page's blocks that has a text in `blocks`."""

    def replace(match):
        text = blocks.get(match[1])
        return f"<!-- {match[1]} -->\n{text}\n\n<!-- end -->" if text else match[0]

    text = re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", replace, page.read_text("utf-8"), flags=re.S)
    page.write_text(text, "utf-8")


def write(root, tables, machine, threads):
    blocks = {name: "\n" + markdown(table.summary or table.rows) for name, table in tables.items()}
    blocks |= {"machine": textwrap.fill(machine, 100), "headline": headline(tables, threads)}
    for page in PAGES:
        fill(root / page, blocks)
