"""The endpoint to which pods report progress. It needs no cache, so every replica serves it."""
