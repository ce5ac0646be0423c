"""Shows what the analysis finds.

verdict.py, as_json.py               `stqla check`, as text and as JSON
explanation.py, latex.py             `stqla explain`, as text and as LaTeX
loops.py, chunks.py                  what both of those say of a loop
dataflow.py, layout.py, diagram.py   the picture: its contents, their places, and the drawing
notation.py, words.py                how formulas are written, and how values are named
"""
