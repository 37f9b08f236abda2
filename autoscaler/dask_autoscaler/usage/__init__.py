"""What a group used, and why its size changed. Nothing here does I/O."""
