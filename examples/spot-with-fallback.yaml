# Work runs on spot nodes while there are any. On-demand nodes take it while there are none, and give it back later.
# The node label is Karpenter's: put in your own, and a toleration if your spot nodes are tainted.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: batch
spec:
  scheduler:
    spec:
      nodeSelector: {karpenter.sh/capacity-type: on-demand}  # all tasks and results are lost with the scheduler
      containers:
        - name: scheduler
          image: ghcr.io/dask/dask:latest
          imagePullPolicy: IfNotPresent
          args: [dask, scheduler]
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
  worker:
    replicas: 0
    spec:
      nodeSelector: {karpenter.sh/capacity-type: on-demand}
      containers:
        - name: worker
          image: ghcr.io/dask/dask:latest
          imagePullPolicy: IfNotPresent
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "2", --memory-limit, 4GiB]
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
---
apiVersion: kubernetes.dask.org/v1
kind: DaskWorkerGroup
metadata:
  name: batch-spot
spec:
  cluster: batch
  worker:
    replicas: 0
    spec:
      nodeSelector: {karpenter.sh/capacity-type: spot}
      containers:
        - name: worker
          image: ghcr.io/dask/dask:latest
          imagePullPolicy: IfNotPresent
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "2", --memory-limit, 4GiB]
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
---
apiVersion: kubernetes.dask.org/v1
kind: DaskAutoscaler
metadata:
  name: batch-spot
spec:
  cluster: batch
  workerGroup: batch-spot
  maximum: 20
  priority: 10  # above the default of 0, so this group grows first
  provisionTimeout: 3m  # keep it longer than a new node takes
---
# The on-demand group takes the work that the spot group cannot get pods for, and what is beyond that group's maximum.
apiVersion: kubernetes.dask.org/v1
kind: DaskAutoscaler
metadata:
  name: batch-on-demand
spec:
  cluster: batch
  maximum: 5
