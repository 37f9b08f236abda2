"""What both the probe and its callers must know. Callers import this, since most other modules load `distributed`."""

NAME_PREFIX = "dask-autoscaler-probe-"
# What a `sync` says of a worker or a group holds for this many seconds, unless a later one says it again.
LEASE = 30.0
# The most that one reply lists.
MOST_DEATHS, MOST_EXITS, MOST_HOLDER_SETS = 100, 500, 300
LONGEST_NAME = 200
# The memory need of a task that must run alone, but for which a pod of any size will do.
ANY_SIZE = 1
# How many threads a cluster gets before joblib counts them. With one it runs everything in the client, and it keeps
# two tasks in flight for each that it has counted.
JOBLIB_THREADS = 4


class Advice:
    """The occasions on which the probe prints a line of a group's outlook."""

    WAIT_FOR_WORKERS, JOBLIB_TIMEOUT, JOBLIB_ONE_THREAD = "wait_for_workers", "joblib-timeout", "joblib-one-thread"
