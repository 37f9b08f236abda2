"""From a spec to the child objects that it calls for. Nothing here does I/O."""
