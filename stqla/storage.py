"""Finds the package's own files, and writes others so that a crash loses nothing."""

import os
import stat
import time
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

DRAFT = ".stqla-{target}-{writer}.partial"  # the name of a file while it is being written
# Windows cannot replace a file that is open, so a writer waits for its readers.
IN_USE = (5, 32)  # ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION
MOST_SECONDS_WAITED = 60
SECONDS_BETWEEN_TRIES = 0.05


def data_folder(name: str) -> Path:
    """A folder that a wheel holds inside the package, and a checkout beside it."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def write_atomically(path: str | os.PathLike[str], data: bytes, mode: int = 0o666) -> None:
    """After a crash at any moment, `path` holds either its old contents or `data`.

    An existing file keeps its permissions, and a new one gets `mode` less the umask.
    """
    old = os.stat(path) if os.path.exists(path) else None
    if old and not stat.S_ISREG(old.st_mode):  # A pipe or a device has no contents to lose.
        Path(path).write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    tag = sha256(os.fsencode(target.name)).hexdigest()[:16]  # The name itself may be too long.
    earlier = list(target.parent.glob(DRAFT.format(target=tag, writer="*")))
    draft = target.with_name(DRAFT.format(target=tag, writer=os.urandom(8).hex()))
    first_mode = old.st_mode & stat.S_IRWXU if old else mode
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, first_mode)) as file:
            if old and os.name == "posix":
                _copy_permissions(old, file.fileno())
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        _replace(target, draft)
    except OSError as error:  # The user has never heard of the draft, so name their own file.
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink()
    # Their writers were killed, or else are still at work and have just been overtaken.
    for leftover in earlier:
        with suppress(OSError):
            leftover.unlink()


def _copy_permissions(old: os.stat_result, descriptor: int) -> None:
    """Only root may give a file away, and some file systems have no owners or modes."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    # What the old group was allowed must not pass to another group.
    withheld = 0 if os.fstat(descriptor).st_gid == old.st_gid else stat.S_IRWXG
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode) & ~withheld)


def _replace(target: Path, draft: Path) -> None:
    deadline = time.monotonic() + MOST_SECONDS_WAITED
    while True:
        try:
            return os.replace(draft, target)
        except OSError as error:
            if isinstance(error, FileNotFoundError) and target.exists():
                return  # A later write of the same file finished first, and cleared this draft.
            if getattr(error, "winerror", None) not in IN_USE or time.monotonic() > deadline:
                raise
        time.sleep(SECONDS_BETWEEN_TRIES)
