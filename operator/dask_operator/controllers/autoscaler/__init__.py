"""DaskAutoscaler: whether it is accepted, and what its group decided."""
