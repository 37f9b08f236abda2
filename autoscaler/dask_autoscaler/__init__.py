"""Sizes a set of Dask worker pods and drains those that leave. It knows no custom resource."""
