# A plain scheduler and a plain Deployment of workers, autoscaled by a sidecar. No operator and no CRDs.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: dask-adapt
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: dask-adapt
rules:
  - {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch]}
  - {apiGroups: [apps], resources: [deployments/scale], verbs: [patch]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: dask-adapt
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dask-adapt}
subjects:
  - {kind: ServiceAccount, name: dask-adapt}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: scheduler
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: dask-scheduler}
  template:
    metadata:
      labels: {app: dask-scheduler}
    spec:
      serviceAccountName: dask-adapt
      containers:
        - name: scheduler
          image: ghcr.io/dask/dask:latest
          imagePullPolicy: IfNotPresent
          args: [dask, scheduler]
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 1Gi}
          readinessProbe:
            tcpSocket: {port: 8786}
        - name: adapt
          image: dask-autoscaler:0.1.0  # the image that you built and pushed
          args: [adapt, --scheduler=tcp://localhost:8786, --target=deployment/worker, --minimum=1, --maximum=3]
          env:
            - {name: DASK_AUTOSCALER_DATA_SCALE_DOWN_DELAY, value: 10s}  # any flag can be given this way
          resources:
            requests: {cpu: 10m, memory: 80Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: dask
spec:
  selector: {app: dask-scheduler}
  ports:
    - {name: tcp-comm, port: 8786}
    - {name: http-dashboard, port: 8787}
---
# Whoever reaches a scheduler's or a worker's port can run code there, so admit only this namespace.
# For clients elsewhere, add to `from`: {namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: NAME}}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dask
spec:
  podSelector:
    matchExpressions:
      - {key: app, operator: In, values: [dask-scheduler, dask-worker]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  # No `replicas`: applying this file again would reset it.
  strategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}  # a new worker is there to take an old one's results
  selector:
    matchLabels: {app: dask-worker}
  template:
    metadata:
      labels: {app: dask-worker}
    spec:
      terminationGracePeriodSeconds: 86400  # the longest that a drain waits for tasks; a drained pod goes at once
      containers:
        - name: worker
          image: ghcr.io/dask/dask:latest
          imagePullPolicy: IfNotPresent
          args: [dask, worker, "tcp://dask:8786", --nthreads, "1", --memory-limit, 1GiB]
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 1Gi}
          # Both look for a connection to the scheduler: 2252 is its port, 8786, in hexadecimal.
          # So a rollout goes on only once a new worker has connected, and SIGTERM waits until adapt has drained the old one.
          readinessProbe:
            exec:
              command: [sh, -c, "grep -qs ':2252 01 ' /proc/net/tcp /proc/net/tcp6"]
            periodSeconds: 2
          lifecycle:
            preStop:
              exec:
                command: [sh, -c, "while grep -qs ':2252 01 ' /proc/net/tcp /proc/net/tcp6; do sleep 1; done"]
