"""The catalog's cells as plain PyTorch loops, in the forms that their papers use.

Each takes the weights by name and then the inputs, as (time, batch, features) or, if static, as
(batch, features). It yields each step's outputs, side by side. `w.sizes` has the cell's sizes.
"""

from tests.catalog.loops import filters, layers, memories, science, vectors


def find(name):
    modules = filters, layers, memories, science, vectors
    [loop] = (getattr(module, name) for module in modules if hasattr(module, name))
    return loop
