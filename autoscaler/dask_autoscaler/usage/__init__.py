"""Accounts for a worker group's pod time and task time, and for why its size changed.

After each reconcile, `accountant.py` takes what the group is using from `rates.py`, and notes it in a ledger
(`ledger.py`). The ledger's entries are appended to the group's stored record (`record.py`). The records of runs that
have ended are folded into their namespace's history (`history.py`).

The accountant also updates metrics. Nothing else here has a side effect.
"""
