{{- $clusterWide := include "dask-autoscaler.namespaces" . | fromJsonArray | empty }}
{{- if and .Values.rbac.create .Values.rbac.aggregate $clusterWide }}
{{- $to := "rbac.authorization.k8s.io/aggregate-to" }}
{{- $editors := dict (print $to "-edit") "true" (print $to "-admin") "true" }}
{{- $viewers := merge (dict (print $to "-view") "true") $editors }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "dask-autoscaler.metadata" (dict "root" . "namespace" "" "suffix" "-view" "labels" $viewers) }}
rules:
  - apiGroups: [kubernetes.dask.org]
    resources: [daskclusters, daskworkergroups, daskautoscalers, daskjobs, daskclusters/scale, daskworkergroups/scale]
    verbs: [get, list, watch]
  - apiGroups: [kubernetes.dask.org]
    resources: [daskusagerecords]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "dask-autoscaler.metadata" (dict "root" . "namespace" "" "suffix" "-edit" "labels" $editors) }}
rules:
  - apiGroups: [kubernetes.dask.org]
    resources: [daskclusters, daskworkergroups, daskautoscalers, daskjobs]
    verbs: [create, update, patch, delete, deletecollection]
  - apiGroups: [kubernetes.dask.org]
    resources: [daskclusters/scale, daskworkergroups/scale]
    verbs: [update, patch]
{{- end }}
