"""From usage records to what `dask-autoscaler report` prints. Nothing here does I/O."""
