"""The models of `dask_autoscaler.simulation`, subclassed so that things go wrong in them and are written down.

Start with `world.py`. What the models write down is what really happened: none of it comes from the planner.
"""
