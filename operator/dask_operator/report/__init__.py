"""From usage records to what `dask-autoscaler report` prints. Nothing here does I/O.

`summary.py` computes the values of `views.py`, with suggestions from `replays.py` and `pod_size.py`. `outline.py` puts
them into words, and `formats.py` renders the result.
"""
