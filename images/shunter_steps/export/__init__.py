"""Turns the trained shards into results that other programs load."""
