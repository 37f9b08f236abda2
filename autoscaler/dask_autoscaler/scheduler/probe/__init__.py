"""Runs inside the scheduler, to say what no standard handler does.

These files are sent as one piece of source text. So they may use only `distributed` and the standard library of
Python 3.9, and their private names must differ. Anything that they raise, the scheduler logs and survives.
"""
