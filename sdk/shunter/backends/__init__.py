"""Backends, which run TrainJobs: on a Kubernetes cluster, or on this machine."""
