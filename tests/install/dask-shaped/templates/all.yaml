apiVersion: v1
kind: Service
metadata: {name: {{ .Release.Name }}-dask-scheduler}
spec:
  selector: {component: scheduler}
  ports: [{port: 8786}]
{{- $commands := dict "scheduler" "--port=8786" "worker" (printf "%s-dask-scheduler:8786 --nthreads=1 --memory-limit=1GB --no-nanny" .Release.Name) }}
{{- range $role, $flags := $commands }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ $.Release.Name }}-dask-{{ $role }}}
spec:
  replicas: {{ eq $role "worker" | ternary $.Values.worker.replicas 1 }}
  selector:
    matchLabels: {component: {{ $role }}}
  template:
    metadata:
      labels: {component: {{ $role }}}
    spec:
      containers:
        - name: {{ $role }}
          image: ghcr.io/dask/dask:{{ eq $role "worker" | ternary $.Values.worker.tag "latest" }}
          imagePullPolicy: IfNotPresent
          args: {{ printf "dask %s --no-dashboard %s" $role $flags | splitList " " | toJson }}
{{- end }}
