"""The Kubernetes backend, which talks to a cluster where the operator runs."""
