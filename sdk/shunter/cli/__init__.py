"""The `shunter` command."""

import atexit
import gc

# Most of a command's time goes to imports, whose objects are never freed. Garbage collection of
# them, while running and again at exit, would take a quarter of that time.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
