"""Load, bounds and history in; a size and its reason out. `step.py` is the way in. Nothing here does I/O."""
