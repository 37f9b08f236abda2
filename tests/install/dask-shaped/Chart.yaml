apiVersion: v2
name: dask
description: For tests. It has the names of the official chart, and like it always renders the workers' replicas.
version: 0.1.0
