"""Every way that a pod leaves. `state_machine.py` has the theory, and `drainer.py` is the way in."""
