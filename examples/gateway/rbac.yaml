# What Gateway's API server needs besides the rights that its chart gives it.
# This is for a release named dask-gateway, which has its clusters in its own namespace, dask-gateway.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: dask-gateway-watch-clusters
rules:
  - apiGroups: [kubernetes.dask.org]
    resources: [daskclusters]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: dask-gateway-watch-clusters
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: dask-gateway-watch-clusters}
subjects:
  - {kind: ServiceAccount, name: api-dask-gateway, namespace: dask-gateway}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: dask-gateway-manage-clusters
rules:
  - apiGroups: [kubernetes.dask.org]
    resources: [daskclusters]
    verbs: [create, patch, delete]
  - apiGroups: [kubernetes.dask.org]
    resources: [daskautoscalers]
    verbs: [create, patch]
  - apiGroups: [kubernetes.dask.org]
    resources: [daskworkergroups]
    verbs: [create, list]
  - apiGroups: [traefik.io]
    resources: [ingressroutes, ingressroutetcps]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create]
---
# One of these for each namespace that has clusters.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: dask-gateway-manage-clusters
  namespace: dask-gateway
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: dask-gateway-manage-clusters}
subjects:
  - {kind: ServiceAccount, name: api-dask-gateway, namespace: dask-gateway}
