"""Keeps compiled code on disk from one process to the next. A fault here costs only time."""

import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from platformdirs import user_cache_path

from stqla.storage import DRAFT, data_folder, write_atomically

MOST_BYTES = 256 * 2**20  # in all entries together
STALE_SECONDS = 3600  # A draft of this age was left by a process that was killed.
ENTRY = "{digest}.stqla"
CHECKSUM_BYTES = sha256().digest_size
SOURCE_SUFFIXES = (".py", ".cuh", ".template", ".lark")


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns. `key` must hold all that shapes it, apart from stqla's own source."""
    if (folder := _private_folder()) is None:
        return build()
    digest = sha256((source_digest() + key).encode(errors="surrogatepass")).hexdigest()
    entry = folder / ENTRY.format(digest=digest)
    if (data := _read(entry)) is None:
        data = build()
        with suppress(OSError):
            entry.unlink(missing_ok=True)  # A refused entry must not pass on its permissions.
            write_atomically(entry, _checksum(entry, data) + data, mode=0o600)
        with suppress(OSError):
            _evict(folder)
    return data


@cache
def source_digest() -> str:
    """Changes with any edit to stqla, and is the same wherever the package is installed."""
    digest = sha256()
    for root in (Path(__file__).parent, data_folder("grammar")):
        for folder, subfolders, names in os.walk(root):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__", "grammar", "cells"})
            for name in sorted(names):
                # Editors keep their locks in hidden files with the same suffix.
                if name.endswith(SOURCE_SUFFIXES) and not name.startswith("."):
                    source = Path(folder, name).read_bytes()
                    digest.update(f"{name} {len(source)} ".encode() + source)
    return digest.hexdigest()


def _private_folder() -> Path | None:
    chosen = os.environ.get("STQLA_CACHE_DIR")
    if chosen in ("", "off"):
        return None
    with suppress(OSError, RuntimeError):  # `expanduser` raises the latter if there is no home.
        folder = Path(chosen or user_cache_path("stqla", appauthor=False)).expanduser()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_trusted(folder.stat()):
            return folder
    return None


def _is_trusted(status: os.stat_result) -> bool:
    """Entries are run as code, so only this user may have been able to write them."""
    if os.name != "posix":  # Windows has no such bits. It guards the user's profile as a whole.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(entry: Path, data: bytes) -> bytes:
    """It covers the name too, so that no entry can stand in for another."""
    return sha256(entry.name.encode() + data).digest()


def _read(entry: Path) -> bytes | None:
    with suppress(OSError), entry.open("rb") as file:
        if _is_trusted(os.fstat(file.fileno())):
            checksum, data = file.read(CHECKSUM_BYTES), file.read()
            if checksum == _checksum(entry, data):
                with suppress(OSError):
                    os.utime(entry)  # Eviction goes by this time.
                return data
    return None


def _evict(folder: Path) -> None:
    """The folder may hold the user's own files, so only names of our own making are touched."""
    for draft in folder.glob(DRAFT.format(target="*", writer="*")):
        with suppress(OSError):  # Another process may have removed it first.
            if time.time() - draft.stat().st_mtime > STALE_SECONDS:
                draft.unlink()
    entries = {}
    for entry in folder.glob(ENTRY.format(digest="[0-9a-f]" * 2 * CHECKSUM_BYTES)):
        with suppress(OSError):
            entries[entry] = entry.stat()
    total = 0
    for entry in sorted(entries, key=lambda entry: entries[entry].st_mtime_ns, reverse=True):
        total += entries[entry].st_size
        if total > MOST_BYTES:
            with suppress(OSError):
                entry.unlink()


# Taken now, the digest describes the code that is running even if the files are upgraded later.
source_digest()
