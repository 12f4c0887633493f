"""Talks to a cluster where the operator runs."""
