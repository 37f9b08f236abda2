"""The probe: a plugin that runs inside the scheduler, and reports what no standard handler does. See docs/probe.md.

`probing.py` sends these files as one piece of source text. So they may use only `distributed` and the standard library
of Python 3.9, each import from this package must fit on one line, and no two files may define the same name.
"""
