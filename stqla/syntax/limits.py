"""How much source the parser takes."""

MAX_CHARACTERS = 1_000_000  # in a file
MAX_STATEMENTS = 10_000  # in a cell
MAX_NESTING = 200  # of brackets
MAX_DELAY = 2**20  # steps
MAX_DIGITS = 400  # in a number
