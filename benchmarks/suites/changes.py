"""Judges two sets of timings of the same cases, on a host whose speed may wander."""

from statistics import geometric_mean, median

from .tables import Table

ALLOWED = 1.05


def ratios(old, new):
    """New time over old: of the best rounds, and the median over rounds taken side by side."""
    return min(new) / min(old), median(b / a for a, b in zip(old, new, strict=False))


def verdict(old, new):
    """Noise seldom raises both ratios, and a real loss does."""
    return ("ok", "unclear", "slower")[sum(ratio > ALLOWED for ratio in ratios(old, new))]


def changes(old, new):
    """A table of the cases, worst first. Each argument has a list of seconds for each case."""
    table = Table("New time over old", f"A case is slower if both ratios are above {ALLOWED}.")
    for case in old.keys() & new.keys():
        best, typical = ratios(old[case], new[case])
        times = {"old, ms": 1000 * min(old[case]), "new, ms": 1000 * min(new[case])}
        found = {"best": best, "median": typical, "verdict": verdict(old[case], new[case])}
        table.rows.append({"case": case} | times | found)
    table.rows.sort(key=lambda row: -min(row["best"], row["median"]))
    missing = sorted(old.keys() ^ new.keys())
    table.at_most("slower cases", 0, sum(row["verdict"] == "slower" for row in table.rows))
    table.at_most("cases that only one side timed", 0, len(missing))
    for case in missing:
        table.note(f"Only one side timed {case}.")
    if table.rows:
        mean = geometric_mean(row["median"] for row in table.rows)
        table.note(f"The geometric mean of the median ratios is {mean:.3f}.")
    return table
