"""What `explain` says of a loop's transition, for the text and the LaTeX alike."""

from stqla.analysis.classify import mixes
from stqla.analysis.findings import Findings, LoopFacts
from stqla.display.chunks import MOST_READS, ChunkedEquations
from stqla.display.formulas import plain
from stqla.display.words import listed
from stqla.ir.nodes import Typed

MEANINGS = {
    "scan": "a scan can take many steps at once",
    "chunks": "matrix products can take a chunk of steps at once",
    "none": "each step waits for the last",
}


def summary(loop: LoopFacts) -> str:
    along = listed(sorted(axis for _, (axis, _) in loop.claim.key))
    return f"{loop.transition}{f' along {along}' * bool(along)}, so {MEANINGS[loop.parallel]}"


def chunked(report: Findings, loop: LoopFacts) -> ChunkedEquations | None:
    memory = loop.memory if loop.parallel == "chunks" else None
    if memory is None or len(memory.forms.reads) > MOST_READS:
        return None
    return ChunkedEquations(report.core_algebra, memory)


def notes(equations: ChunkedEquations) -> list[str]:
    """Sentences that go with the chunked equations."""
    found = ["The steps of a chunk count from 1, and the state is formed only at the last."]
    if equations.gate != 1:
        gate = plain(equations.gate)
        found.append(f"Γ(s, t) is the product of {gate} over the steps s+1 to t.")
    if looped := [plain(equations.reads[read]) for read in equations.memory.looped]:
        found.append(f"One triangular system gives {listed(looped)} at all its steps.")
    return found


def blame(loop: LoopFacts) -> tuple[str, Typed, str] | None:
    """What the loop misses, the term to blame, and what that term does."""
    if (node := loop.claim.blamed) is not None:
        if loop.transition == "nonlinear":
            return "Not affine", node, "is not linear in the state"
        does = "mixes coordinates at full rank" if mixes(node) else "moves coordinates"
        return "Not a diagonal plus terms of rank one", node, does
    fault = loop.obstacle
    if fault is None or (loop.parallel == "scan" and len(loop.claim.delay.axes) < 2):
        return None
    return "Not a single matrix of gates and outer products", fault.node, fault.reason
