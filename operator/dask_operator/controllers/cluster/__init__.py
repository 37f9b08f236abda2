"""DaskCluster: the scheduler, its Service and the default group."""
