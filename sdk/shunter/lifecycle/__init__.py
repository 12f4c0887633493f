"""From a plan and what exists to what happens next. Nothing here does I/O."""
