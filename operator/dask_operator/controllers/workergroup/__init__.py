"""DaskWorkerGroup: runs the reconcile over one Deployment for each worker pod."""
