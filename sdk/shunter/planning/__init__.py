"""Turns a TrainJob and its runtime into Kubernetes objects, without I/O. Start at `plan.py`."""
