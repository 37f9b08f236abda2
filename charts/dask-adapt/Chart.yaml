apiVersion: v2
name: dask-adapt
description: Autoscales the workers of a release of the official dask chart
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
keywords: [dask, autoscaling]
