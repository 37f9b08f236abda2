image:
  repository: dask-autoscaler  # No image is published: build the Dockerfile, push it, and give its repository.
  tag: ""  # The chart's appVersion if empty.
  pullPolicy: IfNotPresent  # When the image is pulled.
imagePullSecrets: []  # For a private registry.

nameOverride: ""  # Replaces the chart's name in the names of objects.
fullnameOverride: ""  # Replaces the whole prefix of the names of objects.

replicas: 1  # Operator pods. One leads, and a standby takes over within 20s.
watchNamespaces: []  # Watch only these namespaces, with Roles and nothing cluster-wide.

rbac:
  create: true  # Create the operator's roles and bindings.
  cluster: true  # If false, and watchNamespaces is empty, watch only the release's namespace.
  aggregate: true  # When cluster-wide, add the Dask resources to the view, edit and admin roles.
  readNodes: true  # When cluster-wide, read nodes, to notice those that are spot, about to go or lost.
  tlsSecretNames: []  # The Secrets that clusters may name in spec.scheduler.tls. ["*"] allows all.
  tlsSecretNamespaces: []  # Namespaces in which clusters may name any Secret, as those of Dask Gateway do.

serviceAccount:
  create: true  # Create the operator's service account.
  name: ""  # Named after the release if empty.
  annotations: {}  # For the service account.

workerAllocation:
  size: null  # Create a group's workers this many at a time.
  delay: null  # The wait between batches, such as 30 or "1m".

quotaSharing: true  # Even out the autoscaled groups that compete for a ResourceQuota.
pinPods: true  # Ask node autoscalers to spare busy pods. GKE Autopilot starts no Spot pod that asks this.
disruptionBudgets: true  # Make kubectl drain and node upgrades wait for job runners and busy schedulers.

networkPolicy:
  ingress: []  # Who else every cluster admits, such as a hub's notebooks, written as a NetworkPolicy's ingress rules.
  scrapers: []  # The peers that scrape the scheduler and worker monitors. If empty, pods of any namespace that are labelled as Prometheus, vmagent or Alloy.

usage:
  retention: 90d  # How long usage is kept for `report`. With 0 it goes with its cluster or job.
  prices: {}  # The price of an hour of each resource, for everyone's `report`: of a core of `cpu`, a GiB of `memory`, or one unit of any other. They are stored in the namespace kube-public.

logging:
  format: text  # text or json.
  level: info  # debug, info, warning or error.

resources:  # Enough for 1,000 clusters; see docs/performance.md.
  requests: {cpu: 50m, memory: 128Mi}
  limits: {memory: 512Mi}

podLabels: {}  # For the operator's pods.
podAnnotations: {}  # For the operator's pods.
podSecurityContext:  # For the operator's pods. With securityContext, it meets the restricted Pod Security level. On OpenShift, which assigns the user and the group, 65532 is left out.
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:  # For the operator's container.
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
livenessProbe:  # Timing of the probe on /healthz.
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6

extraEnv: []  # For the operator's container.
volumes: []  # For the operator's pods.
volumeMounts: []  # For the operator's container.
nodeSelector: {}  # For the operator's pods.
tolerations: []  # For the operator's pods.
affinity: {}  # If empty, replicas prefer different nodes.
topologySpreadConstraints: []  # For the operator's pods.
priorityClassName: ""  # For the operator's pods.

metrics:
  operator:
    serviceMonitor:
      enabled: false  # Scrape the operator. Needs the Prometheus Operator, as do the other monitors and the alerts.
      namespace: ""  # The release's namespace if empty.
      additionalLabels: {}  # Labels by which Prometheus selects this object.
      interval: 15s  # The time between scrapes.
      metricRelabelings: []  # Applied before samples are stored.
  scheduler:
    serviceMonitor:
      enabled: false  # Scrape schedulers, whose image must have prometheus-client.
      namespace: ""  # The release's namespace if empty.
      namespaceSelector: {}  # The watched namespaces if empty.
      additionalLabels: {}  # Labels by which Prometheus selects this object.
      interval: 15s  # The time between scrapes.
      jobLabel: ""  # The label that names the job.
      targetLabels: [dask.org/cluster-name]  # Copied from the Service to the samples.
      metricRelabelings: []  # Applied before samples are stored.
  worker:
    podMonitor:
      enabled: false  # Scrape workers, on their port named http-dashboard.
      namespace: ""  # The release's namespace if empty.
      namespaceSelector: {}  # The watched namespaces if empty.
      additionalLabels: {}  # Labels by which Prometheus selects this object.
      interval: 15s  # The time between scrapes.
      jobLabel: ""  # The label that names the job.
      podTargetLabels: [dask.org/cluster-name, dask.org/workergroup-name]  # Copied from the pod to the samples.
      metricRelabelings: []  # Applied before samples are stored.
  alerts:
    enabled: false  # Install the alert rules as a PrometheusRule.
    additionalLabels: {}  # Labels by which Prometheus selects this object.
  dashboard:
    enabled: false  # Install the Grafana dashboard as a ConfigMap.
    labels: {grafana_dashboard: "1"}  # Labels by which Grafana's sidecar finds the ConfigMap.
