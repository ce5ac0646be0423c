"""Verifies any kind of proof."""

from stqla.analysis.checker.loops import LoopChecker
from stqla.analysis.checker.types import TypeChecker
from stqla.analysis.packing.unpack import unpack
from stqla.analysis.proofs import (
    Chunking,
    Derivation,
    InvalidProof,
    Refutation,
    Transition,
    Typing,
    require,
)
from stqla.ir.cell import Cell


def verify(cell: Cell, *proofs: Derivation | Typing | Refutation | Transition | Chunking) -> None:
    """Raises `InvalidProof` unless each proof holds: that the cell is strong, consistent or weak,
    that a loop has a transition, or that chunks can carry a diagonal one."""
    types, loops = TypeChecker(unpack(cell)), LoopChecker(unpack(cell))
    try:
        for proof in proofs:
            if isinstance(proof, Transition):
                loops.transition(proof)
            elif isinstance(proof, Chunking):
                LoopChecker(cell.core).chunking(proof)
            elif isinstance(proof, Typing):
                types.typing(proof)
            elif isinstance(proof, Derivation):
                types.typing(proof.typing)
                loops.separation(proof.heights)
            else:
                require(bool(proof.cases or proof.circuits), "it refutes nothing")
                types.cases(proof.cases)
                for circuit in proof.circuits:
                    loops.circuit(circuit)
    except (LookupError, TypeError, AttributeError) as error:
        raise InvalidProof(f"it refers to something that is not there: {error}") from error
