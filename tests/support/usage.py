"""Time and memory of a command and all that it starts. The time is reported, never asserted."""

import contextlib
import threading
import time
from types import SimpleNamespace

import psutil


@contextlib.contextmanager
def reporting_usage(label):
    others = set(psutil.Process().children(recursive=True))
    usage, started, done = SimpleNamespace(peak=0), time.monotonic(), threading.Event()

    def sample():
        while not done.wait(0.1):
            with contextlib.suppress(psutil.Error):
                processes = set(psutil.Process().children(recursive=True)) - others
                usage.peak = max(usage.peak, sum(p.memory_info().rss for p in processes))

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield usage
    finally:
        done.set()
    print(f"\n{label}: {time.monotonic() - started:.0f} s, {usage.peak / 2**30:.2f} GiB at peak")
