"""`dask-autoscaler demo`: the real operator and a real Dask workload, in the sandbox."""
