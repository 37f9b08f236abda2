{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "dask-autoscaler.serviceAccount" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "dask-autoscaler.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- end }}
