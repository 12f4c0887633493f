import contextlib
import os
import pty
import subprocess

from shunter.cli.status import curve
from tests.support.builders import runtime, step, train_job
from tests.support.commands import BIN, cli, write_yaml

RETITLE = "\x1b]0;title\x07"
REPORTER = f"""
import os, time
from shunter import update_trainjob_status

print({RETITLE!r} + "[bold]hello", flush=True)
for step in range(1, 1200):
    metrics = {{"step": step, "loss": 1 / step, "tokens_per_second": 1234, "note": {RETITLE!r}}}
    update_trainjob_status(progress_percent=40, estimated_remaining_seconds=7200, metrics=metrics)
    time.sleep(0.1)
    if os.path.exists("stop"):
        raise SystemExit({RETITLE!r} + "bye")
"""


@contextlib.contextmanager
def on_a_terminal(*arguments):
    """Yields a function that reads on until a text has appeared, and returns all so far."""
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120", "PYTHONIOENCODING": "utf-8"}
    process = subprocess.Popen([BIN / "shunter", *arguments], stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)
    shown = bytearray()

    def until(text):
        while text.encode() not in shown:
            shown.extend(os.read(ours, 2**16))
        return shown.decode(errors="replace")

    try:
        yield until
    finally:
        process.terminate()
        with contextlib.suppress(OSError):
            while os.read(ours, 2**16):
                pass
        process.wait()
        os.close(ours)


def test_figures_are_drawn_on_a_terminal_and_escapes_are_only_shown(tmp_path):
    job = train_job(trainer={"command": ["python", "-c", REPORTER]})
    with on_a_terminal("run", write_yaml(tmp_path, job, runtime(step("node")))) as run_until:
        run_until("█")
        plain = cli("status", "job").stdout
        with on_a_terminal("status", "job") as status_until:
            drawn = status_until("STATE")
        (tmp_path / "stop").touch()
        followed = run_until("The log:")

    for text in (plain, drawn, followed):
        assert all(part in text for part in ("40%", "1,234 tokens/s", "Time left:", "2h"))
    assert "█" in drawn
    assert plain.isascii()
    assert "\x1b" not in plain
    assert "node: \\x1b]0;title\\x07[bold]hello" in followed
    assert (log := cli("logs", "job").stdout).startswith("\\x1b]0;title\\x07[bold]hello\n")
    assert not any("\x1b]" in text or "\x07" in text for text in (drawn, followed, log))


def test_the_curve_is_spaced_by_step():
    assert curve([(1, 8), (2, 8), (3, 8), (40, 1)]) == "███▁"
    assert curve([(1, 2), (2, 2)]) == "▁▁"
    assert len(curve([(step, step) for step in range(400)])) == 40
