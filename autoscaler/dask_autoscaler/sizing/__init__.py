"""Load, bounds and history in; a size and its reason out. Nothing here does I/O."""
