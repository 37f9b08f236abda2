daskRelease: dask  # The release of the dask chart, in this namespace.
scheduler: ""  # The scheduler's address. That release's Service if empty.
workers: ""  # The workers' Deployment. That release's if empty.
settings: {}  # A DaskAutoscaler's settings, such as {minimum: 1, maximum: 20}.

image:
  repository: dask-autoscaler  # No image is published: build the Dockerfile, and name where you pushed it.
  tag: ""  # The chart's appVersion if empty.
  pullPolicy: IfNotPresent  # When the image is pulled.
imagePullSecrets: []  # For a private registry.

resources:  # For the container.
  requests: {cpu: 10m, memory: 80Mi}
  limits: {memory: 256Mi}
nodeSelector: {}  # For the pod.
tolerations: []  # For the pod.
