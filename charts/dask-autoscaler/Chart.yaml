apiVersion: v2
name: dask-autoscaler
description: A Kubernetes operator and autoscaler for Dask that retires workers without losing work
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
keywords: [dask, operator, autoscaling]
