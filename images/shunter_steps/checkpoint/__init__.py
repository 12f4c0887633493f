"""Writes, checks, mirrors and restores checkpoints."""
