"""ResourceQuotas: what a pod costs, and how a namespace's groups share them. Nothing here does I/O."""
