# A second group for adaptive-cluster.yaml. Only tasks submitted with resources={"GPU": 1} make it grow.
apiVersion: kubernetes.dask.org/v1
kind: DaskWorkerGroup
metadata:
  name: demo-gpu
spec:
  cluster: demo
  worker:
    replicas: 0
    spec:
      containers:
        - name: worker
          image: ghcr.io/dask/dask:latest
          imagePullPolicy: IfNotPresent
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "1", --resources, GPU=1]
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi, nvidia.com/gpu: 1}
---
apiVersion: kubernetes.dask.org/v1
kind: DaskAutoscaler
metadata:
  name: demo-gpu
spec:
  cluster: demo
  workerGroup: demo-gpu
  maximum: 2
