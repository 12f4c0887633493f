"""Fetches a model or a dataset."""
