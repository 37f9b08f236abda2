{{- with .Values.metrics.operator.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "dask-autoscaler.metadata" (dict "root" $ "namespace" (.namespace | default $.Release.Namespace) "labels" .additionalLabels) }}
spec:
  namespaceSelector: {matchNames: [{{ $.Release.Namespace | quote }}]}
  selector:
    matchLabels: {{- include "dask-autoscaler.selector" $ | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .interval }}
      honorLabels: true  # `namespace` is the Dask cluster's, not the operator's
      metricRelabelings: {{ toJson .metricRelabelings }}
{{- end }}
{{- end }}

{{- with .Values.metrics.scheduler.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "dask-autoscaler.metadata" (dict "root" $ "suffix" "-schedulers" "namespace" (.namespace | default $.Release.Namespace) "labels" .additionalLabels) }}
spec:
  {{ include "dask-autoscaler.namespaceSelector" (dict "root" $ "own" .namespaceSelector) }}
  selector:
    matchLabels: {dask.org/component: scheduler}
  jobLabel: {{ .jobLabel | quote }}
  targetLabels: {{ toJson .targetLabels }}
  endpoints:
    - port: http-dashboard
      interval: {{ .interval }}
      metricRelabelings: {{ toJson .metricRelabelings }}
{{- end }}
{{- end }}

{{- with .Values.metrics.worker.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "dask-autoscaler.metadata" (dict "root" $ "suffix" "-workers" "namespace" (.namespace | default $.Release.Namespace) "labels" .additionalLabels) }}
spec:
  {{ include "dask-autoscaler.namespaceSelector" (dict "root" $ "own" .namespaceSelector) }}
  selector:
    matchLabels: {dask.org/component: worker}
  jobLabel: {{ .jobLabel | quote }}
  podTargetLabels: {{ toJson .podTargetLabels }}
  podMetricsEndpoints:
    - port: http-dashboard
      interval: {{ .interval }}
      metricRelabelings: {{ toJson .metricRelabelings }}
{{- end }}
{{- end }}

{{- if .Values.metrics.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "dask-autoscaler.metadata" (dict "root" . "labels" .Values.metrics.alerts.additionalLabels) }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.metrics.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "dask-autoscaler.metadata" (dict "root" . "suffix" "-dashboard" "labels" .Values.metrics.dashboard.labels) }}
data:
  dask-autoscaler.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
