"""The disk cache: whatever goes wrong, the caller gets the right bytes."""

import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from stqla import cache

ROOT = Path(cache.__file__).parents[1]
posix = pytest.mark.skipif(os.name != "posix", reason="needs owners and modes")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STQLA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def is_built(key, data=b"code"):
    """Asks for `data` under `key`, and tells whether the cache had to build it."""
    builds = []
    assert cache.cached(key, lambda: builds.append(key) or data) == data
    return bool(builds)


def add(folder, key, data=b"code"):
    before = set(folder.glob("*"))
    assert is_built(key, data)
    [entry] = set(folder.glob("*")) - before
    return entry


def start(program):
    command = [sys.executable, "-c", f"import os, sys; from stqla.cache import *\n{program}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, text=True, **pipes)


def fail(number):
    def failing(*_, **__):
        raise OSError(number, os.strerror(number))

    return failing


def test_each_key_is_built_once(folder):
    cases = [("a", b"1"), ("b", b""), ("σ\udc80/..", b"\r\n\0")]
    assert [is_built(*case) for case in cases * 2] == [True] * 3 + [False] * 3


def test_a_failed_build_raises_and_stores_nothing(folder):
    with pytest.raises(FileNotFoundError):
        cache.cached("a", fail(errno.ENOENT))
    assert not list(folder.iterdir())


@pytest.mark.parametrize("value", ["", "off"])
def test_it_can_be_turned_off(value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("STQLA_CACHE_DIR", value)
    assert is_built("a") and is_built("a") and not list(tmp_path.iterdir())


@posix
def test_by_default_it_is_a_private_folder_in_the_home(tmp_path, monkeypatch):
    monkeypatch.delenv("STQLA_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    umask = os.umask(0)
    try:
        assert is_built("a") and not is_built("a")
    finally:
        os.umask(umask)
    [entry] = tmp_path.rglob("stqla/*")
    assert (entry.parent.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)


@posix
def test_a_user_with_no_home_gets_no_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("STQLA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert is_built("a") and is_built("a") and not list(tmp_path.iterdir())


def test_a_damaged_entry_is_built_again(folder):
    entry, other = add(folder, "a"), add(folder, "b", b"other code")
    whole = entry.read_bytes()
    truncated = [whole[:length] for length in (0, 5, len(whole) - 4, len(whole) - 1)]
    for damaged in (*truncated, whole[:-1] + b"?", whole + b"?", other.read_bytes()):
        entry.write_bytes(damaged)
        assert is_built("a") and not is_built("a")


@posix
@pytest.mark.parametrize("bit", [0o020, 0o002])
def test_what_others_can_write_is_not_read(folder, bit):
    entry = add(folder, "a", b"planted")
    entry.chmod(0o600 | bit)
    assert is_built("a") and not is_built("a")
    folder.chmod(0o700 | bit)
    assert is_built("a") and is_built("b") and list(folder.iterdir()) == [entry]


@posix
def test_a_folder_of_another_user_is_not_read(folder, monkeypatch):
    add(folder, "a", b"planted")
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert is_built("a") and is_built("a")


@pytest.mark.skipif(os.name != "posix" or os.geteuid(), reason="only root can give a file away")
def test_an_entry_of_another_user_is_not_read(folder):
    os.chown(add(folder, "a", b"planted"), 1, 1)
    assert is_built("a") and not is_built("a")


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    monkeypatch.setattr(os, "fsync", fail(errno.ENOSPC))
    assert is_built("a") and is_built("a") and not list(folder.iterdir())


def test_a_read_only_folder_still_serves_its_entries(folder, monkeypatch):
    add(folder, "a")
    for call in ("open", "mkdir", "utime", "unlink"):  # Modes would not stop root.
        monkeypatch.setattr(os, call, fail(errno.EROFS))
    assert not is_built("a") and is_built("b") and is_built("b")


def test_a_folder_that_cannot_be_made(folder):
    folder.write_text("mine")
    assert is_built("a") and is_built("a") and folder.read_text() == "mine"


def test_the_least_recently_used_go_first_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    entries = [add(folder, key, bytes(1000)) for key in "abc"]
    mine = [folder / name for name in ("notes.stqla", "0" * 64, ".film.partial")]
    for path in mine:
        path.write_bytes(bytes(5000))
    for age, path in enumerate(mine + entries):
        os.utime(path, (1e9 + 10 * age,) * 2)
    assert not is_built("a", bytes(1000))
    newest = add(folder, "d", bytes(1000))
    assert set(folder.iterdir()) == {*mine, entries[0], entries[2], newest}


def test_a_kill_in_mid_write_leaves_a_draft_only_until_it_is_stale(folder):
    killed = start("os.fsync = lambda _: os._exit(9); cached('a', lambda: b'lost')")
    killed.communicate()
    [draft] = folder.iterdir()
    assert killed.returncode == 9 and is_built("b") and draft.exists()
    os.utime(draft, (time.time() - 2 * cache.STALE_SECONDS,) * 2)
    assert is_built("c") and not draft.exists() and is_built("a")


def test_cold_processes_that_race_all_get_the_right_bytes(folder):
    program = """
print('torch' in sys.modules, flush=True)
input()
print(all(cached(str(n), lambda: bytes([n]) * 9999) == bytes([n]) * 9999 for n in range(20)))
"""
    racers = [start(program) for _ in range(3)]
    assert [racer.stdout.readline() for racer in racers] == ["False\n"] * 3
    for racer in racers:
        print(file=racer.stdin, flush=True)
    assert [racer.communicate()[0] for racer in racers] == ["True\n"] * 3
    assert not any(is_built(str(n), bytes([n]) * 9999) for n in range(20))
    assert len(list(folder.iterdir())) == 20


def test_an_edit_to_any_kind_of_source_starts_afresh(folder, tmp_path, monkeypatch):
    package = tmp_path / "site/stqla"
    shutil.copytree(ROOT / "stqla", package, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "grammar", package / "grammar")  # as in a wheel
    monkeypatch.setattr(cache, "__file__", str(package / "cache.py"))
    monkeypatch.setattr(cache, "data_folder", package.joinpath)
    monkeypatch.setattr(cache, "source_digest", cache.source_digest.__wrapped__)
    assert is_built("a") and not is_built("a")
    for suffix in ("py", "cuh", "template", "lark"):
        with max(package.rglob(f"*.{suffix}")).open("ab") as source:
            source.write(b"\n")
        assert is_built("a")
