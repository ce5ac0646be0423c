"""A report as JSON. Values are numbered by `cell.position`, and described under `values`."""

from collections.abc import Callable
from typing import Any

from stqla.analysis.bases.rules import rule_of
from stqla.analysis.findings import Findings
from stqla.analysis.proofs import Case, Chain, Derivation, Refutation
from stqla.display.verdict import rewired, signatures
from stqla.display.words import location, mixer, named
from stqla.ir.nodes import Typed

Json = dict[str, Any]
LONGEST_TEXT = 80  # characters that are quoted of a value


def report(report: Findings) -> Json:
    return {
        "name": report.name,
        "strong": report.strong,
        "consistent": report.consistent,
        "separated": report.separated,
        "loops": [dict(loop) for loop in report.loops],
        "depth": dict(report.depth),
        "proof": report.proof and _proof(report, report.proof),
        "refutation": report.refutation and _refutation(report, report.refutation),
    }


def _value(report: Findings, node: Typed) -> Json:
    number, text = report.unpacked.position[node], named(report, node, LONGEST_TEXT)
    file, line = location(report, node)
    found = {"id": number, "text": text, "line": line, "column": node.span.column}
    return found | {"file": file} if file else found


def _proof(report: Findings, proof: Derivation) -> Json:
    cell, typing, values = report.unpacked, proof.typing, []
    for node in filter(typing.types.__contains__, cell.reads):
        found = _value(report, node) | {"type": typing.name(node), "rule": rule_of(cell, node)}
        if node in typing.gates:
            found["gate"] = cell.position[node.operands[typing.gates[node]]]
        values.append(found)
    return {"types": list(typing.names), "params": signatures(report, typing), "values": values}


def _refutation(report: Findings, refutation: Refutation) -> Json:
    mentioned: set[Typed] = set()

    def number(node: Typed) -> int:
        mentioned.add(node)
        return report.unpacked.position[node]

    cases = [_case(case, number) for case in refutation.cases]
    mentioned.update(*(product.operands for case in refutation.cases for product in case.gates))
    circuits = [
        {"route": [*map(number, each.route)], "through": [*dict.fromkeys(map(mixer, each.mixers))]}
        for each in refutation.circuits
    ]
    return {
        "cases": cases,
        "circuits": circuits,
        "values": [_value(report, node) for node in report.unpacked.reads if node in mentioned],
        "repair": report.repair and str(report.repair),
        "rewired": rewired(report),
    }


def _case(case: Case, number: Callable[[Typed], int]) -> Json:
    gates = [
        {"product": number(product), "gate": number(product.operands[gate])}
        for product, gate in case.gates.items()
    ]
    if isinstance(case, Chain):
        steps = [
            step._asdict() | {"value": number(step.value), "sources": [*map(number, step.sources)]}
            for step in case.steps
        ]
        return {"gates": gates, "start": number(case.start), "steps": steps}
    return {"gates": gates, "product": number(case.product), "cases": list(case.cases)}
