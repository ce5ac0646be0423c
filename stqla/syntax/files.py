"""Where the grammar and the catalog are, and how much source the parser takes."""

from pathlib import Path

MAX_CHARACTERS = 1_000_000  # in a file
MAX_STATEMENTS = 10_000  # in a cell
MAX_NESTING = 200  # of brackets
MAX_DELAY = 2**20  # steps
MAX_DIGITS = 400  # in a number


def data_folder(name: str) -> Path:
    """A folder that a wheel holds inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
