"""Running Shunter's programs as a user does."""

import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parent.parent.parent
TOOLS = ROOT / ".tools/bin"
BIN = Path(sys.executable).parent


def run(*command, env=None, check=False, **options):
    done = subprocess.run(
        [str(word) for word in command],
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        capture_output=True,
        text=True,
        **options,
    )
    done.output = done.stdout + done.stderr
    assert not check or done.returncode == 0, done.output
    return done


def shunter(*arguments, **options):
    return run(BIN / "shunter", *arguments, **options)


def cli(*arguments, env=None, cwd=".", input="", check=False):
    """Like `shunter`, but in this process, which saves the start of an interpreter."""
    from shunter.cli.app import main

    out, err, code = io.StringIO(), io.StringIO(), 0
    handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(cwd):
        for name, value in (env or {}).items():
            patch.setenv(name, str(value))
        for name, stream in {"stdin": io.StringIO(input), "stdout": out, "stderr": err}.items():
            patch.setattr(sys, name, stream)
        patch.setattr(sys, "argv", ["shunter", *map(str, arguments)])
        try:
            main()
        except SystemExit as stop:
            code = stop.code or 0
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
    done = subprocess.CompletedProcess(arguments, code, out.getvalue(), err.getvalue())
    done.output = done.stdout + done.stderr
    assert not check or code == 0, done.output
    return done


def write_yaml(directory, *documents):
    path = directory / "job.yaml"
    path.write_text(yaml.safe_dump_all(documents))
    return path


def read_metrics(results, key="loss"):
    return [json.loads(line)[key] for line in (results / "metrics.jsonl").read_text().splitlines()]


def eventually(probe, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.1)
    return value


def free_ports(count):
    """In a row, and below the range that outgoing connections use."""

    def is_free(port):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                return False
        return True

    starts = range(10_000 + os.getpid() % 47 * 200, 20_000, count)
    return next(
        ports for start in starts if all(map(is_free, ports := range(start, start + count)))
    )


def unavailable(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
