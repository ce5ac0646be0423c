"""Atomic writes, on the kinds of file that users point them at."""

import os
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from stqla import storage
from stqla.storage import write_atomically

posix = pytest.mark.skipif(os.name != "posix", reason="needs modes, links and pipes")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    return tmp_path / "file"


@posix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o400])
def test_the_mode_is_kept_and_is_never_wider(path, monkeypatch, mode):
    create, born = os.open, []

    def watch(*arguments):
        descriptor = create(*arguments)
        born.append(stat.S_IMODE(os.fstat(descriptor).st_mode))
        return descriptor

    path.chmod(mode)
    monkeypatch.setattr(os, "open", watch)
    write_atomically(path, b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", mode)
    assert born == [mode & 0o700]


def test_a_new_file_gets_the_usual_mode_and_may_have_a_long_name(path):
    new = path.with_name("n" * (255 if os.name == "posix" else 99))
    write_atomically(new, b"a\nb")
    assert (new.read_bytes(), new.stat().st_mode) == (b"a\nb", path.stat().st_mode)


@pytest.mark.skipif(os.name != "posix" or os.geteuid(), reason="only root can give a file away")
def test_the_owner_is_kept_or_else_the_new_group_gains_nothing(path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    os.chown(path, 1, 2)
    path.chmod(0o640)
    write_atomically(path, b"new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1, 2)
    monkeypatch.setattr(os, "fchown", refuse)
    write_atomically(path, b"newer")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@posix
def test_a_link_stays_a_link(path):
    (link := path.with_name("link")).symlink_to(path)
    write_atomically(link, b"new")
    assert link.is_symlink() and path.read_bytes() == b"new"


@posix
def test_pipes_and_devices_are_written_through(tmp_path):
    os.mkfifo(named := tmp_path / "pipe")
    named_end = os.open(named, os.O_RDONLY | os.O_NONBLOCK)
    (pipe_end, pipe), (terminal_end, terminal) = os.pipe(), os.openpty()
    ends = {named: named_end, f"/dev/fd/{pipe}": pipe_end, os.ttyname(terminal): terminal_end}
    for name, end in ends.items():
        write_atomically(name, b"through")
        assert os.read(end, 99) == b"through" and not Path(name).is_file()
    for descriptor in (*ends.values(), pipe, terminal):
        os.close(descriptor)


def test_an_error_names_the_users_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.+file'$"):
        write_atomically(tmp_path / "absent" / "file", b"")


def test_the_next_write_clears_what_a_kill_left(path):
    program = f"""
import os, stqla.storage
os.fsync = lambda _: os._exit(9)
stqla.storage.write_atomically({str(path)!r}, b"lost")
"""
    root = Path(storage.__file__).parents[1]
    assert subprocess.run([sys.executable, "-c", program], cwd=root).returncode == 9
    assert path.read_bytes() == b"old" and len(list(path.parent.iterdir())) == 2
    write_atomically(path, b"new")
    assert path.read_bytes() == b"new" and list(path.parent.iterdir()) == [path]


def test_writes_that_overlap_all_succeed(path, monkeypatch):
    other = path.with_name("other")

    def overtake(_):
        monkeypatch.undo()
        write_atomically(path, b"second")

    for target in (path, other):
        monkeypatch.setattr(os, "fsync", overtake)
        write_atomically(target, b"first")
    assert path.read_bytes() in (b"first", b"second") and other.read_bytes() == b"first"
    assert set(path.parent.iterdir()) == {path, other}


def test_a_write_outlasts_a_reader(path):
    """Only Windows makes the writer wait. Elsewhere the reader just keeps the old file."""
    with path.open("rb") as reader:
        seen = []
        finish = threading.Timer(0.1, lambda: (seen.append(reader.read()), reader.close()))
        finish.start()
        write_atomically(path, b"new")
        finish.join()
    assert (seen, path.read_bytes()) == ([b"old"], b"new")


def test_a_reader_on_windows_is_waited_for_but_not_for_ever(path, monkeypatch):
    in_use = PermissionError(13, "Access is denied")
    in_use.winerror = 5
    replace, faults = os.replace, [in_use] * 2

    def replace_when_free(*paths):
        if faults:
            raise faults.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", replace_when_free)
    write_atomically(path, b"new")
    faults.append(in_use)
    monkeypatch.setattr(storage, "MOST_SECONDS_WAITED", -1)
    with pytest.raises(PermissionError):
        write_atomically(path, b"newer")
    assert path.read_bytes() == b"new" and list(path.parent.iterdir()) == [path]
