"""From usage records to what `dask-autoscaler report` prints. Nothing here does I/O.

`summary.py` computes the values of `views.py`, with suggestions from `advice.py`. `outline.py` puts them into words,
and `formats.py` renders the result.
"""
