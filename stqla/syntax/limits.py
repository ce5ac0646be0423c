"""How much source the parser takes, and how far it may expand."""

MAX_CHARACTERS = 1_000_000  # in a file and those that it uses
MAX_STATEMENTS = 10_000  # in a cell, as written and with its calls written out
MAX_NESTING = 200  # of brackets, and of calls of functions
MAX_CELL_NESTING = 32  # of instances
MAX_ITERATIONS = 4096  # of one `iterate`
MAX_TERMS = 50_000  # names, numbers and operations that a cell's calls may add to it
MAX_DELAY = 2**20  # steps
MAX_DIGITS = 400  # in a number
