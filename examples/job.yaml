# A script with a cluster of its own, which is removed when the script ends.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: squares
spec:
  backoffLimit: 2
  activeDeadlineSeconds: 600
  ttlSecondsAfterFinished: 3600
  autoscaler: {minimum: 0, maximum: 4}
  job:
    spec:
      containers:
        - name: job
          image: ghcr.io/dask/dask:latest
          imagePullPolicy: IfNotPresent
          args:
            - python
            - -c
            - |
              from distributed import Client
              with Client(timeout=120) as client:
                  print(sum(client.gather(client.map(pow, range(10), [2] * 10))))
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 512Mi}
  cluster:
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
      worker:
        spec:
          containers:
            - name: worker
              image: ghcr.io/dask/dask:latest
              imagePullPolicy: IfNotPresent
              args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "1", --memory-limit, 1GiB]
              resources:
                requests: {cpu: 250m, memory: 1Gi}
                limits: {memory: 1Gi}
