"""The passes that make a program faster, in their order."""

from stqla.step.passes import gather_products
from stqla.step.program import Program
from stqla.step.verify import verify


def optimise(program: Program) -> Program:
    return verify(gather_products(program))
