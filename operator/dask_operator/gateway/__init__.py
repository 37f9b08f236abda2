"""A backend for Dask Gateway: `c.DaskGateway.backend_class = "dask_operator.gateway.Backend"`."""

from dask_operator.gateway.backend import Backend

__all__ = ["Backend"]
