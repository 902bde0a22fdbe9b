import errno
import fcntl
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import worldmodels as wm
from worldmodels.cli import main
from worldmodels.storage.files import atomic_path

SLOW_SAVE = """
import sys
from worldmodels.storage.files import atomic_path

with atomic_path(sys.argv[1]) as scratch, scratch.open("w") as file:
    print("first half", file=file, flush=True)
    print("writing", flush=True)
    print(input(), file=file)
"""


def save(path, text):
    with atomic_path(path) as scratch:
        scratch.write_text(text)


def half_saved(path):
    process = subprocess.Popen(
        [sys.executable, "-c", SLOW_SAVE, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    assert process.stdout.readline() == "writing\n"
    return process


@pytest.mark.parametrize("name", ["a[1]*.wm", "x" * 252 + ".wm", "x." + "é" * 126], ids=["pattern", "stem", "suffix"])
def test_the_next_save_removes_what_a_killed_one_left(tmp_path, name):
    target = tmp_path / name
    save(target, "old")
    with half_saved(target) as process:
        process.send_signal(signal.SIGKILL)
    assert (target.read_text(), len(list(tmp_path.iterdir()))) == ("old", 2)
    save(target, "new")
    assert (target.read_text(), list(tmp_path.iterdir())) == ("new", [target])


def test_a_save_in_another_process_is_left_to_finish(tmp_path):
    target = tmp_path / "model.wm"
    with half_saved(target) as process:
        save(target, "quick")
        assert target.read_text() == "quick"
        process.communicate("second half\n")
    assert (target.read_text(), list(tmp_path.iterdir())) == ("first half\nsecond half\n", [target])


def test_threads_that_save_to_one_target_never_mix(tmp_path):
    target = tmp_path / "model.wm"

    def save_and_read(letter):
        with atomic_path(target) as scratch:
            for _ in range(5):
                with scratch.open("a") as file:
                    file.write(letter)
        return target.read_text()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_read, "abcd" * 50)) <= {letter * 5 for letter in "abcd"}
    assert list(tmp_path.iterdir()) == [target]


def test_a_file_system_without_locks_is_saved_to(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with atomic_path(tmp_path / "model") as scratch:
        scratch.write_text("outer")
        save(tmp_path / "model", "inner")
    assert (tmp_path / "model").read_text() == "outer"


@pytest.mark.parametrize("name", ["data.wmd", "link"])
def test_a_read_only_file_is_refused(tmp_path, name):
    target = tmp_path / "data.wmd"
    target.write_text("dear")
    target.chmod(0o444)
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(PermissionError, match=rf"{name}: it is read-only\. Make it writable"):
        wm.collect("CartPole-v1", 10).save(tmp_path / name)
    assert (target.read_text(), len(list(tmp_path.iterdir()))) == ("dear", 2)


def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="Name a file"):
        save(tmp_path / "pipe", "new")
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("collect Absent-v0 --force", "data.wmd"),
        ("fit absent.wmd", "model.wm"),
        ("train --env CartPole-v1 --real-steps 10 --resume", "agent.wmd"),
    ],
)
def test_the_command_line_refuses_a_read_only_output_before_any_work(tmp_path, monkeypatch, capsys, command, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).touch(0o444)
    with pytest.raises(SystemExit):
        main(command.split())
    assert capsys.readouterr().err.startswith(f"Error: Cannot write {name}: it is read-only.")
