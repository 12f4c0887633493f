"""Reads datasets and corpora, tokenizes them, and serves the tokens."""
