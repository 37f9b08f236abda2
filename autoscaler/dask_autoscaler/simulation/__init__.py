"""Runs the real planner against models of Kubernetes, Dask and the clock, with no I/O. `report` replays records on it.

Start with `world.py`. Nothing fails in these models. The tests subclass them to add faults.
"""
