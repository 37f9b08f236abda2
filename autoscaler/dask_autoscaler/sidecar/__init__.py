"""`dask-autoscaler adapt`: the engine beside a scheduler, with no operator."""
