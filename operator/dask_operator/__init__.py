"""The Kubernetes operator: custom resources, their controllers and the command line."""
