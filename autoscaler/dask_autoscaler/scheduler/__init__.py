"""Talking to a Dask scheduler, which is a tenant and is not trusted."""
