"""What a process runs on: the work queue, health, logs, metrics and TLS."""
