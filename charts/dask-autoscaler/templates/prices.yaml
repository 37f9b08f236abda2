{{- with dig "usage" "prices" dict .Values.AsMap }}
{{- $pairs := list }}
{{- range $resource, $price := . }}
{{- /* Helm would print a small price as 1e-05, which `report` does not take. */}}
{{- $decimal := regexReplaceAll "\\.?0*$" (printf "%.12f" (float64 $price)) "" }}
{{- $pairs = append $pairs (printf "%s=%s" $resource $decimal) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
{{ include "dask-autoscaler.pricesMetadata" $ }}
data:
  prices: {{ join "," $pairs | quote }}
{{- if $.Values.rbac.create }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "dask-autoscaler.pricesMetadata" $ }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [dask-autoscaler-prices]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "dask-autoscaler.pricesMetadata" $ }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dask-autoscaler-prices}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
{{- end }}
{{- end }}

{{- /* `dask-autoscaler report` looks for this name, whatever the release is called. */}}
{{- define "dask-autoscaler.pricesMetadata" -}}
metadata:
  name: dask-autoscaler-prices
  namespace: kube-public
  labels:
    {{- include "dask-autoscaler.labels" . | nindent 4 }}
{{- end }}
