"""The step program, and the passes from one program to another.

value.py, program.py, verify.py               the program itself
lower.py, history.py, shapes.py, complex.py   from a cell to a program
passes.py, static.py, stacking.py             resets, lengths, static inputs and stacks of layers
optimise.py                                   runs coalesce.py, cut.py, blocks.py and small.py
adjoint.py, saving.py                         the backward program
memories.py, keys.py, chunk.py, ports.py      linear memories, a chunk of steps at once
"""
