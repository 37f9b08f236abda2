"""DaskJob: a runner pod, and a cluster that lasts as long as it does."""
