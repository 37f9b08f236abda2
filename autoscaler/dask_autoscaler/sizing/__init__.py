"""How many pods a group should have. `autoscaler.py` has the theory, and is the way in. Nothing here does I/O."""
