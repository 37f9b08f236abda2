{{- define "dask-autoscaler.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* Truncated so that the name stays within 63 characters with the suffixes that the templates add. */}}
{{- define "dask-autoscaler.fullname" -}}
{{- $name := include "dask-autoscaler.name" . -}}
{{- $joined := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) -}}
{{ .Values.fullnameOverride | default $joined | trunc 52 | trimSuffix "-" }}
{{- end }}

{{- define "dask-autoscaler.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (.Values.serviceAccount.create | ternary (include "dask-autoscaler.fullname" .) "default") }}
{{- end }}

{{- define "dask-autoscaler.selector" -}}
app.kubernetes.io/name: {{ include "dask-autoscaler.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "dask-autoscaler.labels" -}}
{{ include "dask-autoscaler.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | quote }}
{{- end }}

{{/* Takes the root, and optionally a suffix, a namespace ("" for a cluster-wide object) and more labels. */}}
{{- define "dask-autoscaler.metadata" -}}
metadata:
  name: {{ include "dask-autoscaler.fullname" .root }}{{ .suffix }}
  {{- with hasKey . "namespace" | ternary .namespace .root.Release.Namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels:
    {{- merge (dict) (.labels | default dict) (include "dask-autoscaler.labels" .root | fromYaml) | toYaml | nindent 4 }}
{{- end }}

{{/* The watched namespaces as a JSON list, which is empty when the operator is cluster-wide. */}}
{{- define "dask-autoscaler.namespaces" -}}
{{ .Values.watchNamespaces | default (.Values.rbac.cluster | ternary list (list .Release.Namespace)) | uniq | toJson }}
{{- end }}

{{- define "dask-autoscaler.namespaceSelector" -}}
{{- $watched := include "dask-autoscaler.namespaces" .root | fromJsonArray -}}
namespaceSelector: {{ .own | default (empty $watched | ternary (dict "any" true) (dict "matchNames" $watched)) | toJson }}
{{- end }}

{{/* The rules that every cluster's NetworkPolicy gets, as a JSON list. */}}
{{- define "dask-autoscaler.clusterIngress" -}}
{{- $values := .Values.networkPolicy | default dict -}}
{{- $rules := $values.ingress | default list -}}
{{- if or .Values.metrics.scheduler.serviceMonitor.enabled .Values.metrics.worker.podMonitor.enabled -}}
{{- /* A monitor does not say where its scraper runs, so by default that is known by its label, in any namespace. */ -}}
{{- $named := dict "key" "app.kubernetes.io/name" "operator" "In" "values" (list "prometheus" "prometheus-agent" "vmagent" "alloy") -}}
{{- $scrapers := $values.scrapers | default (list (dict "namespaceSelector" dict "podSelector" (dict "matchExpressions" (list $named)))) -}}
{{- $rules = append $rules (dict "from" $scrapers "ports" (list (dict "port" "http-dashboard"))) -}}
{{- end -}}
{{ toJson $rules }}
{{- end }}
