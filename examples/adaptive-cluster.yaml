# A cluster that grows to four workers, and shrinks to none. `make demo` runs this file.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: demo
spec:
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: ghcr.io/dask/dask:latest
          imagePullPolicy: IfNotPresent
          args: [dask, scheduler]
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 1Gi}
          ports:
            - {name: tcp-comm, containerPort: 8786}
            - {name: http-dashboard, containerPort: 8787}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
            periodSeconds: 2
            timeoutSeconds: 10
  worker:
    maxMemory: 2Gi  # optional: a task that runs out of memory gets a larger pod, up to this size
    spec:
      containers:
        - name: worker
          image: ghcr.io/dask/dask:latest
          imagePullPolicy: IfNotPresent
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "1", --memory-limit, 1GiB]
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 1Gi}
---
apiVersion: kubernetes.dask.org/v1
kind: DaskAutoscaler
metadata:
  name: demo
spec:
  cluster: demo
  minimum: 0
  maximum: 4
  # Short, so that there is something to watch. The defaults suit real work better.
  scaleDownDelay: 5s
  dataScaleDownDelay: 8s
