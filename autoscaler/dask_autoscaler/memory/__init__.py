"""Why workers died, and how much memory their tasks get next. `recovery.py` is the way in. Nothing here does I/O."""
