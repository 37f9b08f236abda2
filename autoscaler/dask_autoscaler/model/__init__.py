"""Frozen values, and the pure functions that read them. Nothing here does I/O or reads a clock."""
