{{- define "dask-autoscaler.binding" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
{{ include "dask-autoscaler.metadata" . }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ .kind }}
  name: {{ include "dask-autoscaler.fullname" .root }}{{ .suffix }}
subjects:
  - kind: ServiceAccount
    name: {{ include "dask-autoscaler.serviceAccount" .root }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end }}

{{- if .Values.rbac.create }}
{{- range include "dask-autoscaler.namespaces" . | fromJsonArray | default (list "") }}
{{- $role := dict "root" $ "namespace" . "kind" (empty . | ternary "ClusterRole" "Role") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role.kind }}
{{ include "dask-autoscaler.metadata" $role }}
rules:
  - apiGroups: [kubernetes.dask.org]
    resources: [daskclusters, daskworkergroups, daskautoscalers]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [kubernetes.dask.org]
    resources: [daskjobs]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [kubernetes.dask.org]
    resources: [daskclusters/status, daskworkergroups/status, daskautoscalers/status, daskjobs/status]
    verbs: [patch]
  # For blockOwnerDeletion, where OwnerReferencesPermissionEnforcement is on.
  - apiGroups: [kubernetes.dask.org]
    resources: [daskclusters/finalizers, daskworkergroups/finalizers, daskjobs/finalizers]
    verbs: [update]
  - apiGroups: [kubernetes.dask.org]
    resources: [daskusagerecords]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list, watch]
  - apiGroups: [autoscaling]
    resources: [horizontalpodautoscalers]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, patch, delete]
  # Under OwnerReferencesPermissionEnforcement, adopting an orphaned Service needs the `delete` verb.
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  {{- with $.Values.rbac.tlsSecretNames }}
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
    {{- if not (has "*" .) }}
    resourceNames: {{ toJson . }}
    {{- end }}
  {{- end }}
  {{- if and (empty .) $.Values.rbac.readNodes }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  {{- end }}
{{- include "dask-autoscaler.binding" $role }}
{{- end }}
{{- range .Values.rbac.tlsSecretNamespaces | default list | uniq }}
{{- $role := dict "root" $ "namespace" . "suffix" "-tls" "kind" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "dask-autoscaler.metadata" $role }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
{{- include "dask-autoscaler.binding" $role }}
{{- end }}
{{- $leader := dict "root" . "suffix" "-leader" "kind" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "dask-autoscaler.metadata" $leader }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "dask-autoscaler.fullname" . | quote }}]
    verbs: [get, patch]
{{- include "dask-autoscaler.binding" $leader }}
{{- end }}
