"""The probe: a plugin that runs inside the scheduler, counts, and carries out what it is told.

See docs/reference/probe.md.

These modules are sent to the scheduler as text, and imported there under a package name that includes their hash. So
they import each other relatively, and use nothing else but `distributed` and the standard library of Python 3.9.

`tally`, `needs`, `verdicts`, `replicator` and `backups` make the choices. They have no I/O and no clock of their own,
so the simulation runs them too. The other modules connect them to Dask.
"""
