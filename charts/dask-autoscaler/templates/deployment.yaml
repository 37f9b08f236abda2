apiVersion: apps/v1
kind: Deployment
{{ include "dask-autoscaler.metadata" (dict "root" .) }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "dask-autoscaler.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "dask-autoscaler.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      serviceAccountName: {{ include "dask-autoscaler.serviceAccount" . }}
      enableServiceLinks: false
      {{- $context := deepCopy (.Values.podSecurityContext | default dict) }}
      {{- /* OpenShift refuses a fixed user. Elsewhere, an image that names no user needs one. */}}
      {{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
      {{- range list "runAsUser" "runAsGroup" }}
      {{- if eq (int (get $context .)) 65532 }}{{ $_ := unset $context . }}{{ end }}
      {{- end }}
      {{- end }}
      securityContext: {{ toJson $context }}
      containers:
        - name: operator
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - operator
            - --listen=:8080
            # Needed even with one replica, because a rolling update briefly runs two.
            - --leader-lease={{ include "dask-autoscaler.fullname" . }}
            - --log-format={{ .Values.logging.format }}
            - --log-level={{ .Values.logging.level }}
            {{- range include "dask-autoscaler.namespaces" . | fromJsonArray }}
            - --namespace={{ . }}
            {{- end }}
            {{- with .Values.workerAllocation.size }}
            - --worker-batch-size={{ int . }}
            {{- end }}
            {{- with .Values.workerAllocation.delay }}
            - --worker-batch-delay={{ . }}
            {{- end }}
            {{- /* Helm reads a number in a values file as a float, and would print a large one as 7.776e+06. */}}
            {{- $retention := dig "usage" "retention" "90d" .Values.AsMap }}
            - --usage-retention={{ kindIs "string" $retention | ternary $retention (int64 $retention) }}
            {{- /* `helm upgrade --reuse-values` leaves out the values that are new, which must not turn them off. */}}
            {{- if eq (toString .Values.quotaSharing) "false" }}
            - --no-quota-sharing
            {{- end }}
            {{- if eq (toString .Values.pinPods) "false" }}
            - --no-pin-pods
            {{- end }}
            {{- if eq (toString .Values.disruptionBudgets) "false" }}
            - --no-disruption-budgets
            {{- end }}
            - --operator-labels=app.kubernetes.io/name={{ include "dask-autoscaler.name" . }},app.kubernetes.io/instance={{ .Release.Name }}
            {{- with include "dask-autoscaler.clusterIngress" . | fromJsonArray }}
            - {{ printf "--cluster-ingress=%s" (toJson .) | toJson }}
            {{- end }}
          env: {{ toJson .Values.extraEnv }}
          ports:
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe: {{ merge (dict) .Values.livenessProbe (dict "httpGet" (dict "path" "/healthz" "port" "metrics")) | toJson }}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext: {{ toJson .Values.securityContext }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts: {{ append .Values.volumeMounts (dict "name" "scratch" "mountPath" "/tmp") | toJson }}
      # The root file system is read-only, and a credential plugin may need somewhere to write.
      volumes: {{ append .Values.volumes (dict "name" "scratch" "emptyDir" (dict "medium" "Memory" "sizeLimit" "8Mi")) | toJson }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "topologySpreadConstraints" "priorityClassName" "affinity" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- if not .Values.affinity }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "dask-autoscaler.selector" . | nindent 20 }}
      {{- end }}
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "dask-autoscaler.metadata" (dict "root" .) }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "dask-autoscaler.selector" . | nindent 6 }}
{{- end }}
