# Runs the DaskJob of job.yaml again every night. That manifest comes from a ConfigMap:
#
#   kubectl create configmap squares --from-file=examples/job.yaml
apiVersion: batch/v1
kind: CronJob
metadata:
  name: squares
spec:
  schedule: "0 2 * * *"
  jobTemplate:
    spec:
      template:
        spec:
          serviceAccountName: dask-job-starter
          restartPolicy: Never
          containers:
            - name: start
              image: registry.k8s.io/kubectl:v1.34.0
              args: [replace, --force, -f, /manifests/job.yaml]  # deletes the last run, and creates the next
              volumeMounts: [{name: manifests, mountPath: /manifests}]
              resources:
                requests: {cpu: 50m, memory: 128Mi}
          volumes: [{name: manifests, configMap: {name: squares}}]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: dask-job-starter
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: dask-job-starter
rules:
  - {apiGroups: [kubernetes.dask.org], resources: [daskjobs], verbs: [get, list, watch, create, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: dask-job-starter
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dask-job-starter}
subjects:
  - {kind: ServiceAccount, name: dask-job-starter}
