apiVersion: v1
kind: Service
{{ include "dask-autoscaler.metadata" (dict "root" . "suffix" "-metrics") }}
spec:
  selector: {{- include "dask-autoscaler.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
