"""Runs a plan as processes and folders on this machine."""
