"""Turns a dataset into tokens, once, before any accelerator is held."""
