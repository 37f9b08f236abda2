"""What a process runs on: the clock, the work queue, health, logs and metrics."""
