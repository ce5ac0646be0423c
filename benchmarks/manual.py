"""Puts results into the README and the manual, between `<!-- NAME -->` and `<!-- end -->`."""

import re
import textwrap
from collections import defaultdict
from itertools import product
from string import Formatter

from . import chart
from .results import markdown, mean_of, show

PAGES = ("README.md", "docs/performance.md", "docs/c.md")
CHART = "docs/speed.svg"


class _Figures(Formatter):
    def format_field(self, value, spec):
        return super().format_field(value, spec) if spec else show(value)


def _fill(template, row):
    """The text, or None if the row lacks one of its figures."""
    try:
        return _Figures().vformat(template, (), row)
    except KeyError:
        return None


def pivot(suites, keys, entries):
    """Makes a table of the suites' rows, in which rows with the same `keys` share a line.

    `keys` and `entries` give a template for each heading. The headings of `entries` are templates
    too, so one of them may make several columns. Texts that fall in the same place are listed.
    """

    def table(results):
        places = defaultdict(lambda: defaultdict(set))
        for (heading, entry), row in product(entries.items(), _rows(results, suites)):
            library = {"library": row["peer"].split(",")[0]} if "peer" in row else {}
            line = places[tuple(_fill(key, row) for key in keys.values())]
            if text := _fill(entry, row | library):
                line[_fill(heading, row)].add(text)
        lines = [
            dict(zip(keys, key, strict=True)) | {h: ", ".join(sorted(line[h])) for h in line}
            for key, line in places.items()
            if line
        ]
        return "\n" + markdown(lines) if lines else None

    return table


def sentence(suite, template):
    """Makes a sentence of the suite's only row."""
    return lambda results: _fill(template, results[suite].rows[0]) if suite in results else None


def _rows(results, suites):
    """Those of all the suites, or none if one of them has not run."""
    names = suites.split()
    return [row for n in names for row in results[n].rows] if results.keys() >= {*names} else []


CELL, SHAPE, WIDTH = {"Cell": "`{cell}`"}, {"Shape": "{shape}"}, {"Width": "{shape.width}"}
RATIO, TIME_AND_RATIO = "{speed-up:.2f}×", "{stqla, ms} ms, {speed-up:.2f}×"
IN_FULL = {"stqla, ms": "{stqla, ms}", "Speed-up": RATIO, "Fastest peer": "{peer}"}
BY_SHAPE = {"{shape}": TIME_AND_RATIO, "Fastest peers": "{library}"}
BY_BLOCK = {"Block of {shape.time}": "{stqla, µs} µs, {speed-up:.2f}×"}


def headline(results, threads):
    groups = {name: _rows(results, name) for name in ("strong", "matrix")}
    for cell in "lstm", "gru":
        groups[cell] = [row for row in _rows(results, "dense") if row["cell"] == cell]
    means = {name: mean_of(rows) for name, rows in groups.items()}
    if None in means.values() or not (extremes := _range(results, "dense strong matrix")):
        return None
    return (
        "Against the fastest peer for the same cell, a forward and backward pass runs at "
        "{lstm:.1f}× the speed for LSTM, {gru:.1f}× for GRU, {strong:.1f}× for strong cells such "
        "as T-LSTM and minGRU, and {matrix:.1f}× for matrix states such as Mamba's. These are "
        "geometric means at widths from 256 to 1,024 on {threads} CPU threads. Single cases range "
        "from {extremes}."
    ).format(**means, threads=threads, extremes=extremes)


def other_work(results):
    authors = "their authors' packages, or plain PyTorch"
    lines = [
        ("Training LSTMs and GRUs of width 8 to 64", "the fastest peer", "small_training"),
        ("Training language-model layers", authors, "language"),
        ("Training liquid, spiking and hydrological cells", "the same", "liquid hydrology"),
        (
            "Frozen streams of width 16 to 256, on one thread",
            "ONNX Runtime and OpenVINO",
            "streams",
        ),
    ]
    rows = [
        {"Other work": work, "Against": peers, "Speed": _range(results, suites)}
        for work, peers, suites in lines
    ]
    return "\n" + markdown(rows) if all(row["Speed"] for row in rows) else None


def _range(results, suites):
    """The least and the greatest speed-up, or None unless every case has one."""
    ratios = [row.get("speed-up") for row in _rows(results, suites)]
    if not ratios or None in ratios:
        return None
    return " to ".join(f"{r:.1f}×" if r < 10 else f"{r:.0f}×" for r in (min(ratios), max(ratios)))


def int8_errors(results):
    rows = [row for row in _rows(results, "wide_streams") if "error" in row]
    if not rows:
        return None
    ours, theirs = (sorted(row[key] for row in rows) for key in ("error", "peer's error"))
    return (
        f"In int8, the root mean square error against float32 is at most {ours[-1]:.3g}. ONNX "
        f"Runtime's is {theirs[0]:.3g} to {theirs[-1]:.3g}, with or without `reduce_range`, "
        "whichever is less. Its time is without."
    )


# Each block's function gives its text from the results, or None if they do not have its figures.
BLOCKS = {
    "other_work": other_work,
    "dense": pivot("dense", CELL, BY_SHAPE),
    "small_training": pivot(
        "small_training",
        CELL | {"Steps": "{shape.time:,}", "Batch": "{shape.batch}"},
        {"{shape.width}": "{speed-up:.1f}×"},
    ),
    "small_inference": pivot(
        "small_inference", CELL | {"Inputs": "{inputs}"}, {"{shape.width}": "{speed-up:.1f}×"}
    ),
    "strong": pivot("strong", CELL, {"{shape}": RATIO, "Fastest peers": "{library}"}),
    "gates": pivot("gates", CELL, BY_SHAPE),
    "floor": pivot("floor", CELL, {"{shape}": "{ratio:.2f}"}),
    "tlstm": pivot("tlstm", CELL, {"{shape}": TIME_AND_RATIO}),
    "autocast": pivot("autocast", CELL, {"{shape}": TIME_AND_RATIO, "Peer's precision": "{peer}"}),
    "matrix": pivot("matrix", CELL, BY_SHAPE),
    "chunks": pivot(
        "chunks",
        CELL,
        {"{shape}, K = {head}": "{stqla, ms} ms, {speed-up:.2f}× ({against steps:.2f}×)"},
    ),
    "authors": pivot("language liquid hydrology", CELL | SHAPE, IN_FULL),
    "filters": pivot("filters", CELL | {"Pass": "{mode}"} | SHAPE, IN_FULL),
    "steps": pivot(
        "steps",
        {"Call": "`{call}`"} | SHAPE,
        {"stqla, µs": "{stqla, µs}", "Speed-up": RATIO, "Against": "`{peer}`"},
    ),
    "streams": pivot("streams", CELL | WIDTH, BY_BLOCK),
    "overhead": sentence("overhead", "A call to a stream that does next to nothing takes {µs} µs."),
    "wide_streams": pivot("wide_streams", CELL | {"Weights": "{weights}"} | WIDTH, BY_BLOCK),
    "int8_errors": int8_errors,
    "plain_c": pivot(
        "plain_c",
        CELL | {"Inputs": "{inputs}", "Width": "{width}"},
        {"GCC, {block}": "{gcc:.2f}", "Clang, {block}": "{clang:.2f}"},
    ),
    "microcontroller": pivot(
        "microcontroller",
        CELL | {"Width": "{width}"},
        {
            key.capitalize(): f"{{{key}}}"
            for key in ("flash, float32", "flash, bfloat16", "flash, int8", "state", "stack")
        },
    ),
    "exported": pivot(
        "exported", CELL, {"Batch {shape.batch}, width {shape.width}": "{loop, µs} µs ({ratio})"}
    ),
    "paths": pivot(
        "paths",
        {"Interface": "{interface}", "Pass": "{mode}"},
        {"Cases": "{cases}", "Geometric mean": "{mean:.1f}×", "Least": "{worst:.1f}×"},
    ),
    "masks": pivot(
        "masks",
        CELL | SHAPE,
        {"`lengths`": "{lengths:+.0%}", "`reset`": "{reset:+.0%}", "Both": "{both:+.0%}"},
    ),
    "delays": pivot(
        "delays",
        {"D": "{delay:,}"},
        {
            "Inference, `{delayed}`": "{inference, ns} ns",
            "Training, `{delayed}`": "{training, ns} ns",
            "One call, `{delayed}`": "{a call of one step, µs} µs",
        },
    ),
    "spellings": pivot(
        "spellings", {"Construct": "{construct}"}, {"For {mode} at {shape}": "{ratio:.2f}"}
    ),
    "memory": pivot(
        "memory",
        CELL | {"Pass": "{mode}"} | SHAPE,
        {"stqla, MB": "{stqla, MB}", "Peer": "`{peer}`", "Peer, MB": "{peer, MB}"},
    ),
    "dropped": sentence(
        "dropped",
        "A module that has been trained, dropped and collected leaves {MB kept for each:.2f} MB "
        "behind, on average over {modules} LSTMs of different widths.",
    ),
    "startup": pivot(
        "startup",
        CELL,
        {"Empty cache, s": "{empty cache, s:.2f}", "Second process, s": "{second process, s:.3f}"},
    ),
    "compiling": pivot(
        "compiling",
        {"Equations": "{kind}"},
        {
            "Output, {equations}": "{output, s:.2f} s",
            "Gradient, {equations}": "{gradient, s:.2f} s",
        },
    ),
    "checking": pivot("checking", {"Work": "{work}"}, {"Time": "{ms} ms"}),
    "machines": pivot("machines", {"Machine": "{machine}"}, {"Time": "{seconds} s"}),
}


def write(root, results, machine):
    """Fills the pages and draws the chart. It returns the blocks that stay as they were."""
    texts = {name: block(results) for name, block in BLOCKS.items()}
    texts["machine"] = "{hardware}; {packages}.".format(**machine)
    texts["headline"], kept = headline(results, machine["threads"]), []

    def filled(match):
        if not (text := texts.get(match[1])):
            kept.append(match[1])
            return match[0]
        if not text.startswith("\n"):  # A table is not wrapped.
            text = textwrap.fill(text, 100)
        return f"<!-- {match[1]} -->\n{text}\n\n<!-- end -->"

    for page in (root / name for name in PAGES):
        text = re.sub(
            r"<!-- (\w+) -->\n.*?<!-- end -->", filled, page.read_text("utf-8"), flags=re.S
        )
        page.write_text(text, "utf-8")
    if texts["headline"]:
        chart.draw(results, machine["hardware"], root / CHART)
    return kept if texts["headline"] else [*kept, CHART]
