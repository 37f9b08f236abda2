{{- $values := .Values.AsMap }}
{{- $secret := dig "tls" "secretName" "" $values }}
{{- $env := list }}{{ $volumes := list }}{{ $mounts := list }}
{{- if $secret }}
{{- range $name, $file := dict "CA_FILE" "ca.crt" "CLIENT__CERT" "tls.crt" "CLIENT__KEY" "tls.key" }}
{{- $env = append $env (dict "name" (print "DASK_DISTRIBUTED__COMM__TLS__" $name) "value" (print "/etc/dask-tls/" $file)) }}
{{- end }}
{{- $volumes = list (dict "name" "dask-tls" "secret" (dict "secretName" $secret)) }}
{{- $mounts = list (dict "name" "dask-tls" "mountPath" "/etc/dask-tls" "readOnly" true) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
{{ include "dask-adapt.metadata" . }}
  annotations:
    autoscaler.dask.org/workers: {{ include "dask-adapt.workers" . | quote }}  # for upgrade-dask.sh
spec:
  strategy: {type: Recreate}  # there is no leader election, so two pods must never run at once
  selector:
    matchLabels: {{ include "dask-adapt.selector" . }}
  template:
    metadata:
      labels: {{ include "dask-adapt.selector" . }}
    spec:
      serviceAccountName: {{ include "dask-adapt.name" . | quote }}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        {{- /* OpenShift refuses a fixed user. Elsewhere, an image that names no user needs one. */}}
        {{- if not (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
        runAsUser: 65532
        runAsGroup: 65532
        {{- end }}
      containers:
        - name: adapt
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - adapt
            - --listen=:8080
            - {{ printf "--scheduler=%s" (.Values.scheduler | default (printf "%s://%s-scheduler:8786" ($secret | empty | ternary "tcp" "tls") (include "dask-adapt.dask" .))) | quote }}
            - {{ printf "--target=deployment/%s" (include "dask-adapt.workers" .) | quote }}
            {{- range $name, $value := .Values.settings }}
            {{- if kindIs "map" $value }}
            {{- $pairs := list }}
            {{- range $resource, $amount := $value }}{{ $pairs = append $pairs (printf "%s=%v" $resource $amount) }}{{ end }}
            {{- $value = join "," $pairs }}
            {{- end }}
            - {{ printf "--%s=%s" (kebabcase $name) (kindIs "string" $value | ternary $value (toJson $value)) | quote }}
            {{- end }}
            {{- if ne (dig "clientMessages" "Problems" $values) "Problems" }}
            - --client-messages={{ .Values.clientMessages }}
            {{- end }}
          env: {{ concat $env (.Values.extraEnv | default list) | default list | toJson }}
          volumeMounts: {{ concat $mounts (.Values.volumeMounts | default list) | default list | toJson }}
          ports:
            - {name: metrics, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          terminationMessagePolicy: FallbackToLogsOnError
      volumes: {{ concat $volumes (.Values.volumes | default list) | default list | toJson }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
