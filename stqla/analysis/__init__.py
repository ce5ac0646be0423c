"""What can be proved about a cell. `findings.py` gathers it all, and is the place to start.

packing/           writes joins and splits out, before anything is judged
classify.py        finds the loops, and splits learnware from firmware
bases/             is the cell consistent?
separation.py      is it separated?
transition.py      is a loop diagonal, low-rank, linear or nonlinear?
memory*.py         is it a matrix that can take a chunk of steps at once?
algebra/           what is its closed form, and can its gradient grow?
checker/           verifies the data of `proofs.py`, independently of all the above
"""

from stqla.analysis.checker.verify import verify
from stqla.analysis.proofs import InvalidProof

__all__ = ["InvalidProof", "verify"]
