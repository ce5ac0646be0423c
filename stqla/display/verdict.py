"""The proof or refutation, as text."""

from collections import defaultdict
from collections.abc import Iterator

from stqla.analysis.bases.rules import carriers, ends, rule_of
from stqla.analysis.findings import Findings
from stqla.analysis.proofs import Case, Chain, Refutation, Step, Typing
from stqla.diagnostics import Label, annotate
from stqla.display.words import MOST_LISTED, listed, mixer, named, table
from stqla.ir.nodes import Typed

MOST_CASES = 24
MOST_LABELS = 40  # in one chain or on one loop
GATE_WIDTH, LABEL_WIDTH, REASON_WIDTH = 24, 28, 32  # characters that are quoted of an operand
CAPTIONS = {
    "recut": "moves coordinates on the loop",
    "reshape": "one of the reshapes, which do not undo one another",
    "delay": "one block of this is read for another",
}


def headline(report: Findings) -> str:
    consistent = "consistent" if report.consistent else "not consistent"
    separated = "separated" if report.separated else "not separated"
    return f"{report.name} is {'strong' if report.strong else 'weak'}: {consistent}, {separated}"


def text(report: Findings) -> str:
    parts = [headline(report) + "."]
    if report.proof:
        parts += [_derivation(report, report.proof.typing), _separated(report)]
    elif report.refutation:
        if report.refutation.cases:
            parts.append(_inconsistent(report, report.refutation.cases))
        parts += _dense(report, report.refutation)
        if report.repair:
            parts.append(_repair(report))
    return "\n\n".join(parts)


def derivation(report: Findings, typing: Typing) -> list[tuple[str, str, str]]:
    """Each input's and equation's name and type, and the rules that gave it."""
    gates = defaultdict(list)
    for product in sorted(typing.gates, key=report.unpacked.position.__getitem__):
        gate = product.operands[typing.gates[product]]
        gates[product.owner].append(named(report, gate, GATE_WIDTH))
    rows = []
    for name, node in report.unpacked.values.items():
        if node.op == "input":
            reason = "input"
        elif not node.axes:
            reason = "has no basis"
        elif own := gates[name]:
            subject = "the gates are" if own[1:] else "the gate is"
            reason = f"{_reason(report, node)}; {subject} {listed(own)} (T4)"
        else:
            reason = _reason(report, node)
        rows.append((name, typing.name(node), reason))
    return rows


def _reason(report: Findings, node: Typed) -> str:
    """The rule that gives an equation its type, looking through those that only keep one."""
    then = ""  # the rule that follows
    while (rule := rule_of(report.unpacked, node)) == "T1":
        then = then if node.op == "equation" else ", T1"
        [node] = carriers(report.unpacked, node)
        if node.op in ("equation", "input", "param"):
            return f"keeps the type of {node.name} (T1)"
    if rule == "T2":
        return f"one type for {_carriers(report, node, REASON_WIDTH)} (T2{then})"
    if rule == "T3":
        return f"the result of {mixer(node)} (T3{then})"
    return "the type of what is gated" if rule == "T4" else "a free type"


def _carriers(report: Findings, node: Typed, width: int) -> str:
    operands = carriers(report.unpacked, node)
    names = [named(report, arg, width) for arg in operands[: MOST_LISTED + 1]]
    # `listed` would drop one of two that are spelled alike.
    return " and ".join(names) if len(names) == 2 else listed(names, count=len(operands))


def signatures(report: Findings, typing: Typing) -> dict[str, str]:
    """Each parameter's type. A matrix has two."""
    cell, found = report.unpacked, {}
    for node in cell.reads:
        if node.op == "param":
            found[node.name] = typing.name(node)
        for matrix in node.matrices if node.op == "matmul" else ():
            sides = ("scalar" if n is None else typing.name(n) for n in ends(cell, node, matrix))
            found[matrix.name] = " -> ".join(sides)
    return {name: found[name] for name in cell.params if name in found}


def _derivation(report: Findings, typing: Typing) -> str:
    lines = ["Consistent: every value has a type, and no type is downstream of itself."]
    lines += table(derivation(report, typing))
    sharing = defaultdict(list)
    for name, signature in signatures(report, typing).items():
        sharing[signature].append(name)
    if sharing:
        lines += ["Parameters:", *table((", ".join(v), kind) for kind, v in sharing.items())]
    if typing.names:
        lines.append(f"Types, upstream first: {', '.join(typing.names)}")
    return "\n".join(lines)


def _separated(report: Findings) -> str:
    if not report.loops:
        return "Separated: there is no feedback loop."
    rows = []
    for loop in report.loops:
        given = f"stable, given {', '.join(loop.assumes)}" if loop.assumes else ""
        rows.append((listed(loop.blocks), loop.kind, given))
    return "\n".join(["Separated: no loop mixes coordinates.", *table(rows)])


def case_heading(report: Findings, case: Case) -> str:
    """What a case supposes and shows, as a sentence without its full stop."""
    supposed = listed(
        f"{named(report, n.operands[gate])} gates `{named(report, n)}`"
        for n, gate in case.gates.items()
    )
    if isinstance(case, Chain):
        claim = f"the type of {named(report, case.start)} is downstream of itself"
        return f"if {supposed}, {claim}" if supposed else claim
    first, second = sorted(case.cases)
    claim = f"by ({first + 1}) and ({second + 1}), `{named(report, case.product)}` can have no gate"
    return f"{claim} if {supposed}" if supposed else claim


def chain_labels(report: Findings, chain: Chain) -> list[tuple[Typed, str]]:
    """The places in the source that a chain rests on, in its order, and what each shows."""
    arrived: dict[Typed, int] = {}  # for each value, the label from which it has its type
    labels: list[tuple[Typed, str]] = []
    reaches: dict[int, Typed] = {}  # for each label, a value of its type that a later one reads
    for step in chain.steps:
        label = _label(report, step)
        if label is None:
            arrived[step.value] = arrived.get(step.sources[0], -1)
            continue
        reaches |= {arrived[n]: n for n in step.sources if n in arrived}
        arrived[step.value] = len(labels)
        labels.append(label)
    reaches[arrived[chain.start]] = chain.start
    for place, (n, caption) in enumerate(labels):
        reached = reaches.get(place, n)
        if reached != n and not caption.startswith("needs"):
            labels[place] = n, f"{caption}, and of one type with {named(report, reached)}"
    return list(dict.fromkeys(labels))


def _label(report: Findings, step: Step) -> tuple[Typed, str] | None:
    """Where to show a step, and its caption. None for one that only passes a type on."""
    n, first = step.value, step.sources[0]
    other = named(report, first)
    if step.relation == "downstream":
        return n, f"downstream of {other} (T3)"
    if step.relation == "either":
        return n, f"typed as {other} or as {named(report, step.sources[1])} (T4)"
    if step.rule == "T4":
        product, kept = (n, first) if first in n.operands else (first, n)
        return product, f"typed as {named(report, kept)}, since the other is the gate (T4)"
    if step.rule == "T2" and n in first.operands:
        return first, f"needs one type for {_carriers(report, first, LABEL_WIDTH)} (T2)"
    why = {
        "T3": "at the same end of one matrix (T3)",
        "input": "inputs of one space",
        "init": "a state and its init (T2)",
        "like": "its gradient, or its mask",
    }.get(step.rule)
    return (n, f"typed as {other}: {why}") if why else None


def _shown(report: Findings, labels: list[tuple[Typed, str]]) -> str:
    spans: list[Label] = [(n.span, caption) for n, caption in labels[:MOST_LABELS]]
    more = f"\n  ... and {len(labels) - MOST_LABELS} more" if labels[MOST_LABELS:] else ""
    return annotate(report.cell.text, spans) + more


def _inconsistent(report: Findings, cases: tuple[Case, ...]) -> str:
    several = len(cases) > 1
    lines = ["Not consistent: every choice of gates fails."] if several else []
    for number, case in enumerate(cases[:MOST_CASES], 1):
        heading = case_heading(report, case)
        lines.append(f"({number}) {heading}." if several else f"Not consistent: {heading}.")
        if isinstance(case, Chain):
            lines.append(_shown(report, chain_labels(report, case)))
    if len(cases) > MOST_CASES:
        lines.append(f"... and {len(cases) - MOST_CASES} more cases, which --json lists.")
    return "\n".join(lines)


def dense_headings(report: Findings) -> Iterator[str]:
    for loop in (loop for loop in report.loops if loop.mixers):
        only_moves = all(n.op in ("recut", "reshape", "delay") for n in loop.mixers)
        how = "moves values to other coordinates," if only_moves else "passes"
        mixers = listed(map(mixer, loop.mixers))
        yield f"Not separated: the loop of {listed(loop.blocks)} {how} through {mixers}."


def _dense(report: Findings, refutation: Refutation) -> Iterator[str]:
    """Each dense loop, with its source unless a chain has already shown that."""
    chains = (case for case in refutation.cases if isinstance(case, Chain))
    shown = {step.value for chain in chains for step in chain.steps}
    for heading, circuit in zip(dense_headings(report), refutation.circuits, strict=True):
        labels = {}  # The blocks of one operation have one place in the source, and one label.
        for n in circuit.mixers:
            caption = CAPTIONS.get(n.op, "mixes coordinates on the loop")
            labels[n.span, caption] = n, caption
        is_new = shown.isdisjoint(circuit.mixers)
        yield f"{heading}\n{_shown(report, [*labels.values()])}" if is_new else heading


def _repair(report: Findings) -> str:
    return f"A repair: {remedy(report)}.\nIt is a different model; `stqla explain` prints it."


def rewired(report: Findings) -> list[str]:
    """The matrices that the repair changes."""
    return [*dict.fromkeys(m.name for change in report.rewired for m in change.product.matrices)]


def remedy(report: Findings) -> str:
    """What the repair changes, as a sentence without its full stop."""
    matrices = rewired(report)
    reads = [pair for change in report.rewired for pair in change.reads.items()]
    new, old = listed(str(n) for _, n in reads), listed(named(report, n) for n, _ in reads)
    subject = f"{listed(matrices, most=len(matrices))} {'read' if matrices[1:] else 'reads'}"
    return f"the cell is strong if {subject} {new} instead of {old}"
