"""The Kubernetes operator: a kopf controller that carries out what `shunter.lifecycle` decides."""
