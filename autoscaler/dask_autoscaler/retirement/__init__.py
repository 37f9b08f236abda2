"""Who may go, in what order, and the steps of one drain. `step.py` is the way in. Nothing here does I/O."""
