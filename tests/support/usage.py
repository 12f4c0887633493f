"""Time and memory of a command and all that it starts. These are reported, never asserted."""

import contextlib
import threading
import time

import psutil


@contextlib.contextmanager
def reporting_usage(label):
    others = set(psutil.Process().children(recursive=True))
    peak, started, done = 0, time.monotonic(), threading.Event()

    def sample():
        nonlocal peak
        while not done.wait(0.1):
            with contextlib.suppress(psutil.Error):
                processes = set(psutil.Process().children(recursive=True)) - others
                peak = max(peak, sum(process.memory_info().rss for process in processes))

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    print(f"\n{label}: {time.monotonic() - started:.0f} s, {peak / 2**30:.2f} GiB at peak")
