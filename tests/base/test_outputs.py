"""Outputs: what is refused, what is accepted, and what is left behind."""

import errno
import fcntl
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from returnn_tf.base import UserError
from returnn_tf.base.outputs import atomic_path, claimed, write_text

HOLDER = """
import sys
from returnn_tf.base.outputs import atomic_path, claimed
with claimed("out"), atomic_path("out") as partial:
    partial.write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path="out", text="new", **options):
    with claimed(path, **options):
        write_text(path, text)


def test_a_file_is_replaced_only_on_request():
    write(text="old")
    with pytest.raises(UserError, match=r"exists already.\n.*--overwrite"), claimed("out"):
        pytest.fail("the work was started")
    assert Path("out").read_text() == "old"
    write(overwrite=True)
    assert Path("out").read_text() == "new" and os.listdir() == ["out"]


def test_an_empty_file_is_filled_and_stays_private():
    Path("handed").touch(0o600)
    Path("out").symlink_to("handed")
    write()
    assert Path("handed").read_text() == "new" and Path("handed").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("inputs", [["out"], "a,./out", {"files": [Path("link")]}])
def test_an_input_is_never_replaced(inputs):
    write(text="old")
    Path("link").symlink_to("out")
    with pytest.raises(UserError, match="also an input"):
        write(overwrite=True, inputs=inputs)
    assert Path("out").read_text() == "old"


def test_a_file_that_appears_during_the_work_is_kept_and_so_is_ours():
    with pytest.raises(UserError, match="written it meanwhile"), claimed("out"):
        Path("out").write_text("theirs")
        write_text("out", "ours")
    assert {path.read_text() for path in Path().iterdir()} == {"ours", "theirs"}
    assert Path("out").read_text() == "theirs"


def test_a_job_may_repeat_itself():
    write("out.gz")
    write("out.gz", may_repeat=True)
    with pytest.raises(UserError, match="other content"):
        write("out.gz", "different", may_repeat=True)


def test_two_outputs_of_one_job_need_two_names():
    with claimed("out"), pytest.raises(UserError, match="another part of this process"):
        write("./out")
    with atomic_path("out"), pytest.raises(UserError, match="another part of this process"):
        write_text("out", "")


@pytest.mark.parametrize("next_output", ["out", "other"])
def test_a_second_job_refuses_and_the_next_clears_up_after_a_kill(next_output):
    with subprocess.Popen([sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        with pytest.raises(UserError, match=f"process {first.pid} on .* is writing it"):
            write(overwrite=True)
        first.kill()
    assert len(os.listdir()) == 2
    write(next_output)
    assert os.listdir() == [next_output]


def test_without_system_locks_the_lock_file_counts(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", unsupported)
    Path(".out.returnn_tf-lock").write_text("process 7 on another-machine\n")
    with pytest.raises(UserError, match="If that process has ended, delete"):
        write()
    Path(".out.returnn_tf-lock").write_text(f"process 999999999 on {socket.gethostname()}\n")
    write()
    assert os.listdir() == ["out"]


def test_a_pipe_is_written_to():
    os.mkfifo("out")
    reader = os.open("out", os.O_RDONLY | os.O_NONBLOCK)
    write()
    assert os.read(reader, 10) == b"new" and Path("out").is_fifo()
    os.close(reader)


def test_a_name_may_be_as_long_as_the_system_allows():
    write("x" * 255)
    assert os.listdir() == ["x" * 255]


def test_a_full_disk_is_a_short_error():
    with pytest.raises(UserError, match="file 'out':\n  cannot write it: No space left"), atomic_path("out"):
        raise OSError(errno.ENOSPC, "whatever the library says")
    assert not os.listdir()
