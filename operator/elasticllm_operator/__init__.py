"""The Kubernetes operator: the shared controller, run over pods."""
