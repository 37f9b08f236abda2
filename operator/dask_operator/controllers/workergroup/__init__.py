"""DaskWorkerGroup: the engine's pass, over one Deployment for each worker pod."""
