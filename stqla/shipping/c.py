"""`stqla.to_c`: a trained module as two files of C."""

import os
from pathlib import Path

from stqla.nn.module import Recurrent
from stqla.shipping.snapshot import snapshot
from stqla.storage import write_atomically
from stqla.targets.c.files import SIGNATURE, CFiles, check_name
from stqla.targets.rounding import Format


def to_c(
    module: Recurrent, path: str | os.PathLike[str], weights: Format = "float32"
) -> tuple[Path, Path]:
    """Writes the header `path.h` and the source `path.c`, and returns their paths.

    The files' name also starts those of the functions, as in `amp_run`. `weights` is how matrices
    are stored: as "float32", "bfloat16" or "int8".
    """
    header, source = paths_of(path)
    files = CFiles(snapshot(module, weights), header.stem)
    old = header.read_bytes() if header.is_file() else None
    write_atomically(header, files.header.encode("ascii"))
    try:
        write_atomically(source, files.source.encode("ascii"))
    except BaseException:  # A header is of use only with its own source.
        if old is None:
            header.unlink()
        else:
            write_atomically(header, old)
        raise
    return header, source


def paths_of(path: str | os.PathLike[str]) -> tuple[Path, Path]:
    """Those of the header and the source. `path` may already end as either does."""
    folder, name = os.path.split(path)
    name = name[:-2] if name.endswith((".c", ".h")) else name
    check_name(name)
    return Path(folder, f"{name}.h"), Path(folder, f"{name}.c")


def is_generated(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.readline().startswith(f"/* {SIGNATURE}".encode())
