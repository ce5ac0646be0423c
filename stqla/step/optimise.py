"""The passes that make a program faster, in their order."""

from stqla.step.blocks import split_products
from stqla.step.coalesce import coalesce
from stqla.step.cut import cut
from stqla.step.passes import gather_products
from stqla.step.program import Program
from stqla.step.small import spell_out_products
from stqla.step.value import INDEXING
from stqla.step.verify import verify

ROUNDS = 8  # Each undoes one level of joins and splits that lie within each other.


def optimise(program: Program) -> Program:
    """Inputs and outputs keep their order and layout, but may get other axes."""
    program = _rearranged(verify(gather_products(program)))
    spelled = spell_out_products(program)
    return program if spelled is program else _rearranged(verify(spelled))


def _rearranged(program: Program) -> Program:
    """With as few views, slices and joins as the passes can leave."""
    for _ in range(ROUNDS):
        before = program.identity
        for rewrite in (coalesce, cut, split_products):
            if any(value.varies and value.op in INDEXING for value in program.values):
                program = verify(gather_products(verify(rewrite(program))))
        if program.identity == before:
            break
    return program
