"""Shunter on Kubernetes: watches, caches, and carries out what `shunter.lifecycle` decides."""
