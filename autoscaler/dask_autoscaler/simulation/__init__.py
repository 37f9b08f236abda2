"""The engine's real pass, run against a modelled Kubernetes, Dask and clock. It is seeded and does no I/O.

`world.py` is the way in. The models keep their own record of what happened, and share nothing with the engine.
"""
