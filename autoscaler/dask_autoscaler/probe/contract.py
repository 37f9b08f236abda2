"""What both the probe and its callers must know. Callers import this, since most parts would load `distributed`."""

NAME_PREFIX = "dask-autoscaler-probe-"
# The most that one reply lists.
MOST_DEATHS, MOST_EXITS, MOST_HOLDER_SETS = 100, 500, 300
# The memory need of a task that must run alone, but for which a pod of any size will do.
ANY_SIZE = 1
