---
# Generated from the models in dask_operator.resources by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: daskclusters.kubernetes.dask.org}
spec:
  group: kubernetes.dask.org
  scope: Namespaced
  names:
    kind: DaskCluster
    plural: daskclusters
    singular: daskcluster
    categories: [dask]
    shortNames: [daskcluster, dsk]
  versions:
  - name: v1
    served: true
    storage: true
    additionalPrinterColumns:
    - {name: Workers, type: integer, jsonPath: .status.replicas}
    - {name: Status, type: string, jsonPath: .status.phase}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
    - {name: Joined, type: integer, jsonPath: .status.joinedReplicas}
    subresources:
      status: {}
      scale: {specReplicasPath: .spec.scale, statusReplicasPath: .status.replicas, labelSelectorPath: .status.selector}
    schema:
      openAPIV3Schema:
        type: object
        description: A Dask scheduler, its Service, and a default group of workers.
        required: [spec]
        properties:
          spec:
            type: object
            properties:
              scheduler:
                type: object
                properties:
                  metadata:
                    type: object
                    properties:
                      labels:
                        type: object
                        additionalProperties: {type: string, maxLength: 63}
                        description: Extra labels for those objects.
                      annotations:
                        type: object
                        additionalProperties: {type: string, maxLength: 262144}
                        description: Extra annotations for those objects.
                    description: Added to the scheduler's Deployment, pod and Service.
                  spec:
                    type: object
                    required: [containers]
                    properties:
                      activeDeadlineSeconds: {type: integer, format: int64}
                      affinity:
                        type: object
                        properties:
                          nodeAffinity:
                            type: object
                            properties:
                              preferredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  required: [weight, preference]
                                  properties:
                                    preference:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            required: [key, operator]
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchFields:
                                          type: array
                                          items:
                                            type: object
                                            required: [key, operator]
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                    weight: {type: integer, format: int32}
                              requiredDuringSchedulingIgnoredDuringExecution:
                                type: object
                                required: [nodeSelectorTerms]
                                properties:
                                  nodeSelectorTerms:
                                    type: array
                                    items:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            required: [key, operator]
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchFields:
                                          type: array
                                          items:
                                            type: object
                                            required: [key, operator]
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                          podAffinity:
                            type: object
                            properties:
                              preferredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  required: [weight, podAffinityTerm]
                                  properties:
                                    podAffinityTerm:
                                      type: object
                                      required: [topologyKey]
                                      properties:
                                        labelSelector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                required: [key, operator]
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        matchLabelKeys:
                                          type: array
                                          items: {type: string}
                                        mismatchLabelKeys:
                                          type: array
                                          items: {type: string}
                                        namespaceSelector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                required: [key, operator]
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        namespaces:
                                          type: array
                                          items: {type: string}
                                        topologyKey: {type: string}
                                    weight: {type: integer, format: int32}
                              requiredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  required: [topologyKey]
                                  properties:
                                    labelSelector:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            required: [key, operator]
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchLabels:
                                          type: object
                                          additionalProperties: {type: string}
                                    matchLabelKeys:
                                      type: array
                                      items: {type: string}
                                    mismatchLabelKeys:
                                      type: array
                                      items: {type: string}
                                    namespaceSelector:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            required: [key, operator]
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchLabels:
                                          type: object
                                          additionalProperties: {type: string}
                                    namespaces:
                                      type: array
                                      items: {type: string}
                                    topologyKey: {type: string}
                          podAntiAffinity:
                            type: object
                            properties:
                              preferredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  required: [weight, podAffinityTerm]
                                  properties:
                                    podAffinityTerm:
                                      type: object
                                      required: [topologyKey]
                                      properties:
                                        labelSelector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                required: [key, operator]
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        matchLabelKeys:
                                          type: array
                                          items: {type: string}
                                        mismatchLabelKeys:
                                          type: array
                                          items: {type: string}
                                        namespaceSelector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                required: [key, operator]
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        namespaces:
                                          type: array
                                          items: {type: string}
                                        topologyKey: {type: string}
                                    weight: {type: integer, format: int32}
                              requiredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  required: [topologyKey]
                                  properties:
                                    labelSelector:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            required: [key, operator]
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchLabels:
                                          type: object
                                          additionalProperties: {type: string}
                                    matchLabelKeys:
                                      type: array
                                      items: {type: string}
                                    mismatchLabelKeys:
                                      type: array
                                      items: {type: string}
                                    namespaceSelector:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            required: [key, operator]
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchLabels:
                                          type: object
                                          additionalProperties: {type: string}
                                    namespaces:
                                      type: array
                                      items: {type: string}
                                    topologyKey: {type: string}
                      automountServiceAccountToken: {type: boolean}
                      containers:
                        type: array
                        items:
                          type: object
                          required: [name]
                          properties:
                            args:
                              type: array
                              items: {type: string}
                            command:
                              type: array
                              items: {type: string}
                            env:
                              type: array
                              items:
                                type: object
                                required: [name]
                                properties:
                                  name: {type: string}
                                  value: {x-kubernetes-preserve-unknown-fields: true}
                                  valueFrom:
                                    type: object
                                    properties:
                                      configMapKeyRef:
                                        type: object
                                        required: [key]
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                      fieldRef:
                                        type: object
                                        required: [fieldPath]
                                        properties:
                                          apiVersion: {type: string}
                                          fieldPath: {type: string}
                                      fileKeyRef:
                                        type: object
                                        required: [volumeName, path, key]
                                        properties:
                                          key: {type: string}
                                          optional: {type: boolean}
                                          path: {type: string}
                                          volumeName: {type: string}
                                      resourceFieldRef:
                                        type: object
                                        required: [resource]
                                        properties:
                                          containerName: {type: string}
                                          divisor: {x-kubernetes-preserve-unknown-fields: true}
                                          resource: {type: string}
                                      secretKeyRef:
                                        type: object
                                        required: [key]
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                            envFrom:
                              type: array
                              items:
                                type: object
                                properties:
                                  configMapRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                                  prefix: {type: string}
                                  secretRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                            image: {type: string}
                            imagePullPolicy: {type: string}
                            lifecycle:
                              type: object
                              properties:
                                postStart:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            required: [name, value]
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      required: [seconds]
                                      properties:
                                        seconds: {type: integer, format: int64}
                                    tcpSocket:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                preStop:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            required: [name, value]
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      required: [seconds]
                                      properties:
                                        seconds: {type: integer, format: int64}
                                    tcpSocket:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                stopSignal: {type: string}
                            livenessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer, format: int32}
                                grpc:
                                  type: object
                                  required: [port]
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        required: [name, value]
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                tcpSocket:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                                timeoutSeconds: {type: integer, format: int32}
                            name: {type: string}
                            ports:
                              type: array
                              items:
                                type: object
                                required: [containerPort]
                                properties:
                                  containerPort: {type: integer, format: int32}
                                  hostIP: {type: string}
                                  hostPort: {type: integer, format: int32}
                                  name: {type: string}
                                  protocol: {type: string}
                            readinessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer, format: int32}
                                grpc:
                                  type: object
                                  required: [port]
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        required: [name, value]
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                tcpSocket:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                                timeoutSeconds: {type: integer, format: int32}
                            resizePolicy:
                              type: array
                              items:
                                type: object
                                required: [resourceName, restartPolicy]
                                properties:
                                  resourceName: {type: string}
                                  restartPolicy: {type: string}
                            resources:
                              type: object
                              properties:
                                claims:
                                  type: array
                                  items:
                                    type: object
                                    required: [name]
                                    properties:
                                      name: {type: string}
                                      request: {type: string}
                                limits:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                                requests:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                            restartPolicy: {type: string}
                            restartPolicyRules:
                              type: array
                              items:
                                type: object
                                required: [action]
                                properties:
                                  action: {type: string}
                                  exitCodes:
                                    type: object
                                    required: [operator]
                                    properties:
                                      operator: {type: string}
                                      values:
                                        type: array
                                        items: {type: integer, format: int32}
                            securityContext:
                              type: object
                              properties:
                                allowPrivilegeEscalation: {type: boolean}
                                appArmorProfile:
                                  type: object
                                  required: [type]
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                capabilities:
                                  type: object
                                  properties:
                                    add:
                                      type: array
                                      items: {type: string}
                                    drop:
                                      type: array
                                      items: {type: string}
                                privileged: {type: boolean}
                                procMount: {type: string}
                                readOnlyRootFilesystem: {type: boolean}
                                runAsGroup: {type: integer, format: int64}
                                runAsNonRoot: {type: boolean}
                                runAsUser: {type: integer, format: int64}
                                seLinuxOptions:
                                  type: object
                                  properties:
                                    level: {type: string}
                                    role: {type: string}
                                    type: {type: string}
                                    user: {type: string}
                                seccompProfile:
                                  type: object
                                  required: [type]
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                windowsOptions:
                                  type: object
                                  properties:
                                    gmsaCredentialSpec: {type: string}
                                    gmsaCredentialSpecName: {type: string}
                                    hostProcess: {type: boolean}
                                    runAsUserName: {type: string}
                            startupProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer, format: int32}
                                grpc:
                                  type: object
                                  required: [port]
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        required: [name, value]
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                tcpSocket:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                                timeoutSeconds: {type: integer, format: int32}
                            stdin: {type: boolean}
                            stdinOnce: {type: boolean}
                            terminationMessagePath: {type: string}
                            terminationMessagePolicy: {type: string}
                            tty: {type: boolean}
                            volumeDevices:
                              type: array
                              items:
                                type: object
                                required: [name, devicePath]
                                properties:
                                  devicePath: {type: string}
                                  name: {type: string}
                            volumeMounts:
                              type: array
                              items:
                                type: object
                                required: [name, mountPath]
                                properties:
                                  mountPath: {type: string}
                                  mountPropagation: {type: string}
                                  name: {type: string}
                                  readOnly: {type: boolean}
                                  recursiveReadOnly: {type: string}
                                  subPath: {type: string}
                                  subPathExpr: {type: string}
                            workingDir: {type: string}
                      dnsConfig:
                        type: object
                        properties:
                          nameservers:
                            type: array
                            items: {type: string}
                          options:
                            type: array
                            items:
                              type: object
                              properties:
                                name: {type: string}
                                value: {type: string}
                          searches:
                            type: array
                            items: {type: string}
                      dnsPolicy: {type: string}
                      enableServiceLinks: {type: boolean}
                      ephemeralContainers:
                        type: array
                        items:
                          type: object
                          required: [name]
                          properties:
                            args:
                              type: array
                              items: {type: string}
                            command:
                              type: array
                              items: {type: string}
                            env:
                              type: array
                              items:
                                type: object
                                required: [name]
                                properties:
                                  name: {type: string}
                                  value: {x-kubernetes-preserve-unknown-fields: true}
                                  valueFrom:
                                    type: object
                                    properties:
                                      configMapKeyRef:
                                        type: object
                                        required: [key]
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                      fieldRef:
                                        type: object
                                        required: [fieldPath]
                                        properties:
                                          apiVersion: {type: string}
                                          fieldPath: {type: string}
                                      fileKeyRef:
                                        type: object
                                        required: [volumeName, path, key]
                                        properties:
                                          key: {type: string}
                                          optional: {type: boolean}
                                          path: {type: string}
                                          volumeName: {type: string}
                                      resourceFieldRef:
                                        type: object
                                        required: [resource]
                                        properties:
                                          containerName: {type: string}
                                          divisor: {x-kubernetes-preserve-unknown-fields: true}
                                          resource: {type: string}
                                      secretKeyRef:
                                        type: object
                                        required: [key]
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                            envFrom:
                              type: array
                              items:
                                type: object
                                properties:
                                  configMapRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                                  prefix: {type: string}
                                  secretRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                            image: {type: string}
                            imagePullPolicy: {type: string}
                            lifecycle:
                              type: object
                              properties:
                                postStart:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            required: [name, value]
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      required: [seconds]
                                      properties:
                                        seconds: {type: integer, format: int64}
                                    tcpSocket:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                preStop:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            required: [name, value]
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      required: [seconds]
                                      properties:
                                        seconds: {type: integer, format: int64}
                                    tcpSocket:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                stopSignal: {type: string}
                            livenessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer, format: int32}
                                grpc:
                                  type: object
                                  required: [port]
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        required: [name, value]
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                tcpSocket:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                                timeoutSeconds: {type: integer, format: int32}
                            name: {type: string}
                            ports:
                              type: array
                              items:
                                type: object
                                required: [containerPort]
                                properties:
                                  containerPort: {type: integer, format: int32}
                                  hostIP: {type: string}
                                  hostPort: {type: integer, format: int32}
                                  name: {type: string}
                                  protocol: {type: string}
                            readinessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer, format: int32}
                                grpc:
                                  type: object
                                  required: [port]
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        required: [name, value]
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                tcpSocket:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                                timeoutSeconds: {type: integer, format: int32}
                            resizePolicy:
                              type: array
                              items:
                                type: object
                                required: [resourceName, restartPolicy]
                                properties:
                                  resourceName: {type: string}
                                  restartPolicy: {type: string}
                            resources:
                              type: object
                              properties:
                                claims:
                                  type: array
                                  items:
                                    type: object
                                    required: [name]
                                    properties:
                                      name: {type: string}
                                      request: {type: string}
                                limits:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                                requests:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                            restartPolicy: {type: string}
                            restartPolicyRules:
                              type: array
                              items:
                                type: object
                                required: [action]
                                properties:
                                  action: {type: string}
                                  exitCodes:
                                    type: object
                                    required: [operator]
                                    properties:
                                      operator: {type: string}
                                      values:
                                        type: array
                                        items: {type: integer, format: int32}
                            securityContext:
                              type: object
                              properties:
                                allowPrivilegeEscalation: {type: boolean}
                                appArmorProfile:
                                  type: object
                                  required: [type]
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                capabilities:
                                  type: object
                                  properties:
                                    add:
                                      type: array
                                      items: {type: string}
                                    drop:
                                      type: array
                                      items: {type: string}
                                privileged: {type: boolean}
                                procMount: {type: string}
                                readOnlyRootFilesystem: {type: boolean}
                                runAsGroup: {type: integer, format: int64}
                                runAsNonRoot: {type: boolean}
                                runAsUser: {type: integer, format: int64}
                                seLinuxOptions:
                                  type: object
                                  properties:
                                    level: {type: string}
                                    role: {type: string}
                                    type: {type: string}
                                    user: {type: string}
                                seccompProfile:
                                  type: object
                                  required: [type]
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                windowsOptions:
                                  type: object
                                  properties:
                                    gmsaCredentialSpec: {type: string}
                                    gmsaCredentialSpecName: {type: string}
                                    hostProcess: {type: boolean}
                                    runAsUserName: {type: string}
                            startupProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer, format: int32}
                                grpc:
                                  type: object
                                  required: [port]
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        required: [name, value]
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                tcpSocket:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                                timeoutSeconds: {type: integer, format: int32}
                            stdin: {type: boolean}
                            stdinOnce: {type: boolean}
                            targetContainerName: {type: string}
                            terminationMessagePath: {type: string}
                            terminationMessagePolicy: {type: string}
                            tty: {type: boolean}
                            volumeDevices:
                              type: array
                              items:
                                type: object
                                required: [name, devicePath]
                                properties:
                                  devicePath: {type: string}
                                  name: {type: string}
                            volumeMounts:
                              type: array
                              items:
                                type: object
                                required: [name, mountPath]
                                properties:
                                  mountPath: {type: string}
                                  mountPropagation: {type: string}
                                  name: {type: string}
                                  readOnly: {type: boolean}
                                  recursiveReadOnly: {type: string}
                                  subPath: {type: string}
                                  subPathExpr: {type: string}
                            workingDir: {type: string}
                      hostAliases:
                        type: array
                        items:
                          type: object
                          required: [ip]
                          properties:
                            hostnames:
                              type: array
                              items: {type: string}
                            ip: {type: string}
                      hostIPC: {type: boolean}
                      hostNetwork: {type: boolean}
                      hostPID: {type: boolean}
                      hostUsers: {type: boolean}
                      hostname: {type: string}
                      hostnameOverride: {type: string}
                      imagePullSecrets:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                      initContainers:
                        type: array
                        items:
                          type: object
                          required: [name]
                          properties:
                            args:
                              type: array
                              items: {type: string}
                            command:
                              type: array
                              items: {type: string}
                            env:
                              type: array
                              items:
                                type: object
                                required: [name]
                                properties:
                                  name: {type: string}
                                  value: {x-kubernetes-preserve-unknown-fields: true}
                                  valueFrom:
                                    type: object
                                    properties:
                                      configMapKeyRef:
                                        type: object
                                        required: [key]
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                      fieldRef:
                                        type: object
                                        required: [fieldPath]
                                        properties:
                                          apiVersion: {type: string}
                                          fieldPath: {type: string}
                                      fileKeyRef:
                                        type: object
                                        required: [volumeName, path, key]
                                        properties:
                                          key: {type: string}
                                          optional: {type: boolean}
                                          path: {type: string}
                                          volumeName: {type: string}
                                      resourceFieldRef:
                                        type: object
                                        required: [resource]
                                        properties:
                                          containerName: {type: string}
                                          divisor: {x-kubernetes-preserve-unknown-fields: true}
                                          resource: {type: string}
                                      secretKeyRef:
                                        type: object
                                        required: [key]
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                            envFrom:
                              type: array
                              items:
                                type: object
                                properties:
                                  configMapRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                                  prefix: {type: string}
                                  secretRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                            image: {type: string}
                            imagePullPolicy: {type: string}
                            lifecycle:
                              type: object
                              properties:
                                postStart:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            required: [name, value]
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      required: [seconds]
                                      properties:
                                        seconds: {type: integer, format: int64}
                                    tcpSocket:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                preStop:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            required: [name, value]
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      required: [seconds]
                                      properties:
                                        seconds: {type: integer, format: int64}
                                    tcpSocket:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                stopSignal: {type: string}
                            livenessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer, format: int32}
                                grpc:
                                  type: object
                                  required: [port]
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        required: [name, value]
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                tcpSocket:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                                timeoutSeconds: {type: integer, format: int32}
                            name: {type: string}
                            ports:
                              type: array
                              items:
                                type: object
                                required: [containerPort]
                                properties:
                                  containerPort: {type: integer, format: int32}
                                  hostIP: {type: string}
                                  hostPort: {type: integer, format: int32}
                                  name: {type: string}
                                  protocol: {type: string}
                            readinessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer, format: int32}
                                grpc:
                                  type: object
                                  required: [port]
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        required: [name, value]
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                tcpSocket:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                                timeoutSeconds: {type: integer, format: int32}
                            resizePolicy:
                              type: array
                              items:
                                type: object
                                required: [resourceName, restartPolicy]
                                properties:
                                  resourceName: {type: string}
                                  restartPolicy: {type: string}
                            resources:
                              type: object
                              properties:
                                claims:
                                  type: array
                                  items:
                                    type: object
                                    required: [name]
                                    properties:
                                      name: {type: string}
                                      request: {type: string}
                                limits:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                                requests:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                            restartPolicy: {type: string}
                            restartPolicyRules:
                              type: array
                              items:
                                type: object
                                required: [action]
                                properties:
                                  action: {type: string}
                                  exitCodes:
                                    type: object
                                    required: [operator]
                                    properties:
                                      operator: {type: string}
                                      values:
                                        type: array
                                        items: {type: integer, format: int32}
                            securityContext:
                              type: object
                              properties:
                                allowPrivilegeEscalation: {type: boolean}
                                appArmorProfile:
                                  type: object
                                  required: [type]
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                capabilities:
                                  type: object
                                  properties:
                                    add:
                                      type: array
                                      items: {type: string}
                                    drop:
                                      type: array
                                      items: {type: string}
                                privileged: {type: boolean}
                                procMount: {type: string}
                                readOnlyRootFilesystem: {type: boolean}
                                runAsGroup: {type: integer, format: int64}
                                runAsNonRoot: {type: boolean}
                                runAsUser: {type: integer, format: int64}
                                seLinuxOptions:
                                  type: object
                                  properties:
                                    level: {type: string}
                                    role: {type: string}
                                    type: {type: string}
                                    user: {type: string}
                                seccompProfile:
                                  type: object
                                  required: [type]
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                windowsOptions:
                                  type: object
                                  properties:
                                    gmsaCredentialSpec: {type: string}
                                    gmsaCredentialSpecName: {type: string}
                                    hostProcess: {type: boolean}
                                    runAsUserName: {type: string}
                            startupProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer, format: int32}
                                grpc:
                                  type: object
                                  required: [port]
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        required: [name, value]
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                tcpSocket:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                                timeoutSeconds: {type: integer, format: int32}
                            stdin: {type: boolean}
                            stdinOnce: {type: boolean}
                            terminationMessagePath: {type: string}
                            terminationMessagePolicy: {type: string}
                            tty: {type: boolean}
                            volumeDevices:
                              type: array
                              items:
                                type: object
                                required: [name, devicePath]
                                properties:
                                  devicePath: {type: string}
                                  name: {type: string}
                            volumeMounts:
                              type: array
                              items:
                                type: object
                                required: [name, mountPath]
                                properties:
                                  mountPath: {type: string}
                                  mountPropagation: {type: string}
                                  name: {type: string}
                                  readOnly: {type: boolean}
                                  recursiveReadOnly: {type: string}
                                  subPath: {type: string}
                                  subPathExpr: {type: string}
                            workingDir: {type: string}
                      nodeName: {type: string}
                      nodeSelector:
                        type: object
                        additionalProperties: {type: string}
                      os:
                        type: object
                        required: [name]
                        properties:
                          name: {type: string}
                      overhead:
                        type: object
                        additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                      preemptionPolicy: {type: string}
                      priority: {type: integer, format: int32}
                      priorityClassName: {type: string}
                      readinessGates:
                        type: array
                        items:
                          type: object
                          required: [conditionType]
                          properties:
                            conditionType: {type: string}
                      resourceClaims:
                        type: array
                        items:
                          type: object
                          required: [name]
                          properties:
                            name: {type: string}
                            resourceClaimName: {type: string}
                            resourceClaimTemplateName: {type: string}
                      resources:
                        type: object
                        properties:
                          claims:
                            type: array
                            items:
                              type: object
                              required: [name]
                              properties:
                                name: {type: string}
                                request: {type: string}
                          limits:
                            type: object
                            additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                          requests:
                            type: object
                            additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                      restartPolicy: {type: string}
                      runtimeClassName: {type: string}
                      schedulerName: {type: string}
                      schedulingGates:
                        type: array
                        items:
                          type: object
                          required: [name]
                          properties:
                            name: {type: string}
                      securityContext:
                        type: object
                        properties:
                          appArmorProfile:
                            type: object
                            required: [type]
                            properties:
                              localhostProfile: {type: string}
                              type: {type: string}
                          fsGroup: {type: integer, format: int64}
                          fsGroupChangePolicy: {type: string}
                          runAsGroup: {type: integer, format: int64}
                          runAsNonRoot: {type: boolean}
                          runAsUser: {type: integer, format: int64}
                          seLinuxChangePolicy: {type: string}
                          seLinuxOptions:
                            type: object
                            properties:
                              level: {type: string}
                              role: {type: string}
                              type: {type: string}
                              user: {type: string}
                          seccompProfile:
                            type: object
                            required: [type]
                            properties:
                              localhostProfile: {type: string}
                              type: {type: string}
                          supplementalGroups:
                            type: array
                            items: {type: integer, format: int64}
                          supplementalGroupsPolicy: {type: string}
                          sysctls:
                            type: array
                            items:
                              type: object
                              required: [name, value]
                              properties:
                                name: {type: string}
                                value: {type: string}
                          windowsOptions:
                            type: object
                            properties:
                              gmsaCredentialSpec: {type: string}
                              gmsaCredentialSpecName: {type: string}
                              hostProcess: {type: boolean}
                              runAsUserName: {type: string}
                      serviceAccount: {type: string}
                      serviceAccountName: {type: string}
                      setHostnameAsFQDN: {type: boolean}
                      shareProcessNamespace: {type: boolean}
                      subdomain: {type: string}
                      terminationGracePeriodSeconds: {type: integer, format: int64}
                      tolerations:
                        type: array
                        items:
                          type: object
                          properties:
                            effect: {type: string}
                            key: {type: string}
                            operator: {type: string}
                            tolerationSeconds: {type: integer, format: int64}
                            value: {type: string}
                      topologySpreadConstraints:
                        type: array
                        items:
                          type: object
                          required: [maxSkew, topologyKey, whenUnsatisfiable]
                          properties:
                            labelSelector:
                              type: object
                              properties:
                                matchExpressions:
                                  type: array
                                  items:
                                    type: object
                                    required: [key, operator]
                                    properties:
                                      key: {type: string}
                                      operator: {type: string}
                                      values:
                                        type: array
                                        items: {type: string}
                                matchLabels:
                                  type: object
                                  additionalProperties: {type: string}
                            matchLabelKeys:
                              type: array
                              items: {type: string}
                            maxSkew: {type: integer, format: int32}
                            minDomains: {type: integer, format: int32}
                            nodeAffinityPolicy: {type: string}
                            nodeTaintsPolicy: {type: string}
                            topologyKey: {type: string}
                            whenUnsatisfiable: {type: string}
                      volumes:
                        type: array
                        items:
                          type: object
                          required: [name]
                          properties:
                            awsElasticBlockStore:
                              type: object
                              required: [volumeID]
                              properties:
                                fsType: {type: string}
                                partition: {type: integer, format: int32}
                                readOnly: {type: boolean}
                                volumeID: {type: string}
                            azureDisk:
                              type: object
                              required: [diskName, diskURI]
                              properties:
                                cachingMode: {type: string}
                                diskName: {type: string}
                                diskURI: {type: string}
                                fsType: {type: string}
                                kind: {type: string}
                                readOnly: {type: boolean}
                            azureFile:
                              type: object
                              required: [secretName, shareName]
                              properties:
                                readOnly: {type: boolean}
                                secretName: {type: string}
                                shareName: {type: string}
                            cephfs:
                              type: object
                              required: [monitors]
                              properties:
                                monitors:
                                  type: array
                                  items: {type: string}
                                path: {type: string}
                                readOnly: {type: boolean}
                                secretFile: {type: string}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                user: {type: string}
                            cinder:
                              type: object
                              required: [volumeID]
                              properties:
                                fsType: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                volumeID: {type: string}
                            configMap:
                              type: object
                              properties:
                                defaultMode: {type: integer, format: int32}
                                items:
                                  type: array
                                  items:
                                    type: object
                                    required: [key, path]
                                    properties:
                                      key: {type: string}
                                      mode: {type: integer, format: int32}
                                      path: {type: string}
                                name: {type: string}
                                optional: {type: boolean}
                            csi:
                              type: object
                              required: [driver]
                              properties:
                                driver: {type: string}
                                fsType: {type: string}
                                nodePublishSecretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                readOnly: {type: boolean}
                                volumeAttributes:
                                  type: object
                                  additionalProperties: {type: string}
                            downwardAPI:
                              type: object
                              properties:
                                defaultMode: {type: integer, format: int32}
                                items:
                                  type: array
                                  items:
                                    type: object
                                    required: [path]
                                    properties:
                                      fieldRef:
                                        type: object
                                        required: [fieldPath]
                                        properties:
                                          apiVersion: {type: string}
                                          fieldPath: {type: string}
                                      mode: {type: integer, format: int32}
                                      path: {type: string}
                                      resourceFieldRef:
                                        type: object
                                        required: [resource]
                                        properties:
                                          containerName: {type: string}
                                          divisor: {x-kubernetes-preserve-unknown-fields: true}
                                          resource: {type: string}
                            emptyDir:
                              type: object
                              properties:
                                medium: {type: string}
                                sizeLimit: {x-kubernetes-preserve-unknown-fields: true}
                            ephemeral:
                              type: object
                              properties:
                                volumeClaimTemplate:
                                  type: object
                                  required: [spec]
                                  properties:
                                    metadata:
                                      type: object
                                      properties:
                                        annotations:
                                          type: object
                                          additionalProperties: {type: string}
                                        creationTimestamp: {type: string, format: date-time}
                                        deletionGracePeriodSeconds: {type: integer, format: int64}
                                        deletionTimestamp: {type: string, format: date-time}
                                        finalizers:
                                          type: array
                                          items: {type: string}
                                        generateName: {type: string}
                                        generation: {type: integer, format: int64}
                                        labels:
                                          type: object
                                          additionalProperties: {type: string}
                                        managedFields:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              apiVersion: {type: string}
                                              fieldsType: {type: string}
                                              fieldsV1: {x-kubernetes-preserve-unknown-fields: true}
                                              manager: {type: string}
                                              operation: {type: string}
                                              subresource: {type: string}
                                              time: {type: string, format: date-time}
                                        name: {type: string}
                                        namespace: {type: string}
                                        ownerReferences:
                                          type: array
                                          items:
                                            type: object
                                            required: [apiVersion, kind, name, uid]
                                            properties:
                                              apiVersion: {type: string}
                                              blockOwnerDeletion: {type: boolean}
                                              controller: {type: boolean}
                                              kind: {type: string}
                                              name: {type: string}
                                              uid: {type: string}
                                        resourceVersion: {type: string}
                                        selfLink: {type: string}
                                        uid: {type: string}
                                    spec:
                                      type: object
                                      properties:
                                        accessModes:
                                          type: array
                                          items: {type: string}
                                        dataSource:
                                          type: object
                                          required: [kind, name]
                                          properties:
                                            apiGroup: {type: string}
                                            kind: {type: string}
                                            name: {type: string}
                                        dataSourceRef:
                                          type: object
                                          required: [kind, name]
                                          properties:
                                            apiGroup: {type: string}
                                            kind: {type: string}
                                            name: {type: string}
                                            namespace: {type: string}
                                        resources:
                                          type: object
                                          properties:
                                            limits:
                                              type: object
                                              additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                                            requests:
                                              type: object
                                              additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                                        selector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                required: [key, operator]
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        storageClassName: {type: string}
                                        volumeAttributesClassName: {type: string}
                                        volumeMode: {type: string}
                                        volumeName: {type: string}
                            fc:
                              type: object
                              properties:
                                fsType: {type: string}
                                lun: {type: integer, format: int32}
                                readOnly: {type: boolean}
                                targetWWNs:
                                  type: array
                                  items: {type: string}
                                wwids:
                                  type: array
                                  items: {type: string}
                            flexVolume:
                              type: object
                              required: [driver]
                              properties:
                                driver: {type: string}
                                fsType: {type: string}
                                options:
                                  type: object
                                  additionalProperties: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                            flocker:
                              type: object
                              properties:
                                datasetName: {type: string}
                                datasetUUID: {type: string}
                            gcePersistentDisk:
                              type: object
                              required: [pdName]
                              properties:
                                fsType: {type: string}
                                partition: {type: integer, format: int32}
                                pdName: {type: string}
                                readOnly: {type: boolean}
                            gitRepo:
                              type: object
                              required: [repository]
                              properties:
                                directory: {type: string}
                                repository: {type: string}
                                revision: {type: string}
                            glusterfs:
                              type: object
                              required: [endpoints, path]
                              properties:
                                endpoints: {type: string}
                                path: {type: string}
                                readOnly: {type: boolean}
                            hostPath:
                              type: object
                              required: [path]
                              properties:
                                path: {type: string}
                                type: {type: string}
                            image:
                              type: object
                              properties:
                                pullPolicy: {type: string}
                                reference: {type: string}
                            iscsi:
                              type: object
                              required: [targetPortal, iqn, lun]
                              properties:
                                chapAuthDiscovery: {type: boolean}
                                chapAuthSession: {type: boolean}
                                fsType: {type: string}
                                initiatorName: {type: string}
                                iqn: {type: string}
                                iscsiInterface: {type: string}
                                lun: {type: integer, format: int32}
                                portals:
                                  type: array
                                  items: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                targetPortal: {type: string}
                            name: {type: string}
                            nfs:
                              type: object
                              required: [server, path]
                              properties:
                                path: {type: string}
                                readOnly: {type: boolean}
                                server: {type: string}
                            persistentVolumeClaim:
                              type: object
                              required: [claimName]
                              properties:
                                claimName: {type: string}
                                readOnly: {type: boolean}
                            photonPersistentDisk:
                              type: object
                              required: [pdID]
                              properties:
                                fsType: {type: string}
                                pdID: {type: string}
                            portworxVolume:
                              type: object
                              required: [volumeID]
                              properties:
                                fsType: {type: string}
                                readOnly: {type: boolean}
                                volumeID: {type: string}
                            projected:
                              type: object
                              properties:
                                defaultMode: {type: integer, format: int32}
                                sources:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      clusterTrustBundle:
                                        type: object
                                        required: [path]
                                        properties:
                                          labelSelector:
                                            type: object
                                            properties:
                                              matchExpressions:
                                                type: array
                                                items:
                                                  type: object
                                                  required: [key, operator]
                                                  properties:
                                                    key: {type: string}
                                                    operator: {type: string}
                                                    values:
                                                      type: array
                                                      items: {type: string}
                                              matchLabels:
                                                type: object
                                                additionalProperties: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                          path: {type: string}
                                          signerName: {type: string}
                                      configMap:
                                        type: object
                                        properties:
                                          items:
                                            type: array
                                            items:
                                              type: object
                                              required: [key, path]
                                              properties:
                                                key: {type: string}
                                                mode: {type: integer, format: int32}
                                                path: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                      downwardAPI:
                                        type: object
                                        properties:
                                          items:
                                            type: array
                                            items:
                                              type: object
                                              required: [path]
                                              properties:
                                                fieldRef:
                                                  type: object
                                                  required: [fieldPath]
                                                  properties:
                                                    apiVersion: {type: string}
                                                    fieldPath: {type: string}
                                                mode: {type: integer, format: int32}
                                                path: {type: string}
                                                resourceFieldRef:
                                                  type: object
                                                  required: [resource]
                                                  properties:
                                                    containerName: {type: string}
                                                    divisor: {x-kubernetes-preserve-unknown-fields: true}
                                                    resource: {type: string}
                                      podCertificate:
                                        type: object
                                        required: [signerName, keyType]
                                        properties:
                                          certificateChainPath: {type: string}
                                          credentialBundlePath: {type: string}
                                          keyPath: {type: string}
                                          keyType: {type: string}
                                          maxExpirationSeconds: {type: integer, format: int32}
                                          signerName: {type: string}
                                      secret:
                                        type: object
                                        properties:
                                          items:
                                            type: array
                                            items:
                                              type: object
                                              required: [key, path]
                                              properties:
                                                key: {type: string}
                                                mode: {type: integer, format: int32}
                                                path: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                      serviceAccountToken:
                                        type: object
                                        required: [path]
                                        properties:
                                          audience: {type: string}
                                          expirationSeconds: {type: integer, format: int64}
                                          path: {type: string}
                            quobyte:
                              type: object
                              required: [registry, volume]
                              properties:
                                group: {type: string}
                                readOnly: {type: boolean}
                                registry: {type: string}
                                tenant: {type: string}
                                user: {type: string}
                                volume: {type: string}
                            rbd:
                              type: object
                              required: [monitors, image]
                              properties:
                                fsType: {type: string}
                                image: {type: string}
                                keyring: {type: string}
                                monitors:
                                  type: array
                                  items: {type: string}
                                pool: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                user: {type: string}
                            scaleIO:
                              type: object
                              required: [gateway, system, secretRef]
                              properties:
                                fsType: {type: string}
                                gateway: {type: string}
                                protectionDomain: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                sslEnabled: {type: boolean}
                                storageMode: {type: string}
                                storagePool: {type: string}
                                system: {type: string}
                                volumeName: {type: string}
                            secret:
                              type: object
                              properties:
                                defaultMode: {type: integer, format: int32}
                                items:
                                  type: array
                                  items:
                                    type: object
                                    required: [key, path]
                                    properties:
                                      key: {type: string}
                                      mode: {type: integer, format: int32}
                                      path: {type: string}
                                optional: {type: boolean}
                                secretName: {type: string}
                            storageos:
                              type: object
                              properties:
                                fsType: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                volumeName: {type: string}
                                volumeNamespace: {type: string}
                            vsphereVolume:
                              type: object
                              required: [volumePath]
                              properties:
                                fsType: {type: string}
                                storagePolicyID: {type: string}
                                storagePolicyName: {type: string}
                                volumePath: {type: string}
                    description: A Kubernetes pod spec.
                  service:
                    type: object
                    properties:
                      allocateLoadBalancerNodePorts: {type: boolean}
                      clusterIP: {type: string}
                      clusterIPs:
                        type: array
                        items: {type: string}
                      externalIPs:
                        type: array
                        items: {type: string}
                      externalName: {type: string}
                      externalTrafficPolicy: {type: string}
                      healthCheckNodePort: {type: integer, format: int32}
                      internalTrafficPolicy: {type: string}
                      ipFamilies:
                        type: array
                        items: {type: string}
                      ipFamilyPolicy: {type: string}
                      loadBalancerClass: {type: string}
                      loadBalancerIP: {type: string}
                      loadBalancerSourceRanges:
                        type: array
                        items: {type: string}
                      ports:
                        type: array
                        items:
                          type: object
                          required: [port]
                          properties:
                            appProtocol: {type: string}
                            name: {type: string}
                            nodePort: {type: integer, format: int32}
                            port: {type: integer, format: int32}
                            protocol: {type: string}
                            targetPort: {x-kubernetes-int-or-string: true}
                      publishNotReadyAddresses: {type: boolean}
                      selector:
                        type: object
                        additionalProperties: {type: string}
                      sessionAffinity: {type: string}
                      sessionAffinityConfig:
                        type: object
                        properties:
                          clientIP:
                            type: object
                            properties:
                              timeoutSeconds: {type: integer, format: int32}
                      trafficDistribution: {type: string}
                      type: {type: string}
                    description: A Kubernetes Service spec. The selector and port names are filled in.
                  httpApi: {type: boolean, description: 'Turn on the scheduler''s HTTP API, which has no authentication.'}
                  updatePolicy:
                    type: string
                    description: 'When the scheduler is replaced after an edit: `WhenIdle` (it has no tasks or results), `WhenDisconnected`
                      (it has no clients either) or `Immediate`. Default: `WhenIdle`.'
                    enum: [WhenIdle, WhenDisconnected, Immediate]
                  tls:
                    type: object
                    properties:
                      secretName: {type: string, maxLength: 253, description: 'A Secret in this namespace with `ca.crt`, `tls.crt`
                          and `tls.key`, for the operator to connect with.'}
                    required: [secretName]
                    description: For a scheduler that requires TLS.
                required: [spec]
                description: The scheduler.
              worker:
                type: object
                properties:
                  drainTimeout:
                    x-kubernetes-int-or-string: true
                    description: How long a scale-down, or each pod of a rollout, waits for tasks, shuffles and results. If
                      unset, a scale-down waits 10m, and a rollout has no deadline.
                    minimum: 0
                    maxLength: 100
                    maximum: 315360000
                    x-kubernetes-validations:
                    - {rule: 'type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || (self.matches(r''^([0-9]+(\.[0-9]+)?|([0-9]+(\.[0-9]+)?(ms|[smhd]))+)$''))',
                      message: 'write a duration like 90, 90s, 5m or 1h30m', optionalOldSelf: true}
                  fallback:
                    type: string
                    description: 'What a removal with a deadline does once the scheduler has been unusable for 30s: `LIFO`
                      (if unset) removes the newest pods, `Never` waits.'
                    enum: [LIFO, Never]
                  replicas: {type: integer, description: 'The number of worker pods. Default: `1`.', default: 1, minimum: 0,
                    maximum: 10000}
                  metadata:
                    type: object
                    properties:
                      labels:
                        type: object
                        additionalProperties: {type: string, maxLength: 63}
                        description: Extra labels for those objects.
                      annotations:
                        type: object
                        additionalProperties: {type: string, maxLength: 262144}
                        description: Extra annotations for those objects.
                    description: Added to the workers' Deployments and pods.
                  spec:
                    type: object
                    required: [containers]
                    properties:
                      activeDeadlineSeconds: {type: integer, format: int64}
                      affinity:
                        type: object
                        properties:
                          nodeAffinity:
                            type: object
                            properties:
                              preferredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  required: [weight, preference]
                                  properties:
                                    preference:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            required: [key, operator]
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchFields:
                                          type: array
                                          items:
                                            type: object
                                            required: [key, operator]
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                    weight: {type: integer, format: int32}
                              requiredDuringSchedulingIgnoredDuringExecution:
                                type: object
                                required: [nodeSelectorTerms]
                                properties:
                                  nodeSelectorTerms:
                                    type: array
                                    items:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            required: [key, operator]
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchFields:
                                          type: array
                                          items:
                                            type: object
                                            required: [key, operator]
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                          podAffinity:
                            type: object
                            properties:
                              preferredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  required: [weight, podAffinityTerm]
                                  properties:
                                    podAffinityTerm:
                                      type: object
                                      required: [topologyKey]
                                      properties:
                                        labelSelector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                required: [key, operator]
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        matchLabelKeys:
                                          type: array
                                          items: {type: string}
                                        mismatchLabelKeys:
                                          type: array
                                          items: {type: string}
                                        namespaceSelector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                required: [key, operator]
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        namespaces:
                                          type: array
                                          items: {type: string}
                                        topologyKey: {type: string}
                                    weight: {type: integer, format: int32}
                              requiredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  required: [topologyKey]
                                  properties:
                                    labelSelector:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            required: [key, operator]
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchLabels:
                                          type: object
                                          additionalProperties: {type: string}
                                    matchLabelKeys:
                                      type: array
                                      items: {type: string}
                                    mismatchLabelKeys:
                                      type: array
                                      items: {type: string}
                                    namespaceSelector:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            required: [key, operator]
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchLabels:
                                          type: object
                                          additionalProperties: {type: string}
                                    namespaces:
                                      type: array
                                      items: {type: string}
                                    topologyKey: {type: string}
                          podAntiAffinity:
                            type: object
                            properties:
                              preferredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  required: [weight, podAffinityTerm]
                                  properties:
                                    podAffinityTerm:
                                      type: object
                                      required: [topologyKey]
                                      properties:
                                        labelSelector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                required: [key, operator]
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        matchLabelKeys:
                                          type: array
                                          items: {type: string}
                                        mismatchLabelKeys:
                                          type: array
                                          items: {type: string}
                                        namespaceSelector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                required: [key, operator]
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        namespaces:
                                          type: array
                                          items: {type: string}
                                        topologyKey: {type: string}
                                    weight: {type: integer, format: int32}
                              requiredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  required: [topologyKey]
                                  properties:
                                    labelSelector:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            required: [key, operator]
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchLabels:
                                          type: object
                                          additionalProperties: {type: string}
                                    matchLabelKeys:
                                      type: array
                                      items: {type: string}
                                    mismatchLabelKeys:
                                      type: array
                                      items: {type: string}
                                    namespaceSelector:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            required: [key, operator]
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchLabels:
                                          type: object
                                          additionalProperties: {type: string}
                                    namespaces:
                                      type: array
                                      items: {type: string}
                                    topologyKey: {type: string}
                      automountServiceAccountToken: {type: boolean}
                      containers:
                        type: array
                        items:
                          type: object
                          required: [name]
                          properties:
                            args:
                              type: array
                              items: {type: string}
                            command:
                              type: array
                              items: {type: string}
                            env:
                              type: array
                              items:
                                type: object
                                required: [name]
                                properties:
                                  name: {type: string}
                                  value: {x-kubernetes-preserve-unknown-fields: true}
                                  valueFrom:
                                    type: object
                                    properties:
                                      configMapKeyRef:
                                        type: object
                                        required: [key]
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                      fieldRef:
                                        type: object
                                        required: [fieldPath]
                                        properties:
                                          apiVersion: {type: string}
                                          fieldPath: {type: string}
                                      fileKeyRef:
                                        type: object
                                        required: [volumeName, path, key]
                                        properties:
                                          key: {type: string}
                                          optional: {type: boolean}
                                          path: {type: string}
                                          volumeName: {type: string}
                                      resourceFieldRef:
                                        type: object
                                        required: [resource]
                                        properties:
                                          containerName: {type: string}
                                          divisor: {x-kubernetes-preserve-unknown-fields: true}
                                          resource: {type: string}
                                      secretKeyRef:
                                        type: object
                                        required: [key]
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                            envFrom:
                              type: array
                              items:
                                type: object
                                properties:
                                  configMapRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                                  prefix: {type: string}
                                  secretRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                            image: {type: string}
                            imagePullPolicy: {type: string}
                            lifecycle:
                              type: object
                              properties:
                                postStart:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            required: [name, value]
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      required: [seconds]
                                      properties:
                                        seconds: {type: integer, format: int64}
                                    tcpSocket:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                preStop:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            required: [name, value]
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      required: [seconds]
                                      properties:
                                        seconds: {type: integer, format: int64}
                                    tcpSocket:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                stopSignal: {type: string}
                            livenessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer, format: int32}
                                grpc:
                                  type: object
                                  required: [port]
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        required: [name, value]
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                tcpSocket:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                                timeoutSeconds: {type: integer, format: int32}
                            name: {type: string}
                            ports:
                              type: array
                              items:
                                type: object
                                required: [containerPort]
                                properties:
                                  containerPort: {type: integer, format: int32}
                                  hostIP: {type: string}
                                  hostPort: {type: integer, format: int32}
                                  name: {type: string}
                                  protocol: {type: string}
                            readinessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer, format: int32}
                                grpc:
                                  type: object
                                  required: [port]
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        required: [name, value]
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                tcpSocket:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                                timeoutSeconds: {type: integer, format: int32}
                            resizePolicy:
                              type: array
                              items:
                                type: object
                                required: [resourceName, restartPolicy]
                                properties:
                                  resourceName: {type: string}
                                  restartPolicy: {type: string}
                            resources:
                              type: object
                              properties:
                                claims:
                                  type: array
                                  items:
                                    type: object
                                    required: [name]
                                    properties:
                                      name: {type: string}
                                      request: {type: string}
                                limits:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                                requests:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                            restartPolicy: {type: string}
                            restartPolicyRules:
                              type: array
                              items:
                                type: object
                                required: [action]
                                properties:
                                  action: {type: string}
                                  exitCodes:
                                    type: object
                                    required: [operator]
                                    properties:
                                      operator: {type: string}
                                      values:
                                        type: array
                                        items: {type: integer, format: int32}
                            securityContext:
                              type: object
                              properties:
                                allowPrivilegeEscalation: {type: boolean}
                                appArmorProfile:
                                  type: object
                                  required: [type]
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                capabilities:
                                  type: object
                                  properties:
                                    add:
                                      type: array
                                      items: {type: string}
                                    drop:
                                      type: array
                                      items: {type: string}
                                privileged: {type: boolean}
                                procMount: {type: string}
                                readOnlyRootFilesystem: {type: boolean}
                                runAsGroup: {type: integer, format: int64}
                                runAsNonRoot: {type: boolean}
                                runAsUser: {type: integer, format: int64}
                                seLinuxOptions:
                                  type: object
                                  properties:
                                    level: {type: string}
                                    role: {type: string}
                                    type: {type: string}
                                    user: {type: string}
                                seccompProfile:
                                  type: object
                                  required: [type]
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                windowsOptions:
                                  type: object
                                  properties:
                                    gmsaCredentialSpec: {type: string}
                                    gmsaCredentialSpecName: {type: string}
                                    hostProcess: {type: boolean}
                                    runAsUserName: {type: string}
                            startupProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer, format: int32}
                                grpc:
                                  type: object
                                  required: [port]
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        required: [name, value]
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                tcpSocket:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                                timeoutSeconds: {type: integer, format: int32}
                            stdin: {type: boolean}
                            stdinOnce: {type: boolean}
                            terminationMessagePath: {type: string}
                            terminationMessagePolicy: {type: string}
                            tty: {type: boolean}
                            volumeDevices:
                              type: array
                              items:
                                type: object
                                required: [name, devicePath]
                                properties:
                                  devicePath: {type: string}
                                  name: {type: string}
                            volumeMounts:
                              type: array
                              items:
                                type: object
                                required: [name, mountPath]
                                properties:
                                  mountPath: {type: string}
                                  mountPropagation: {type: string}
                                  name: {type: string}
                                  readOnly: {type: boolean}
                                  recursiveReadOnly: {type: string}
                                  subPath: {type: string}
                                  subPathExpr: {type: string}
                            workingDir: {type: string}
                      dnsConfig:
                        type: object
                        properties:
                          nameservers:
                            type: array
                            items: {type: string}
                          options:
                            type: array
                            items:
                              type: object
                              properties:
                                name: {type: string}
                                value: {type: string}
                          searches:
                            type: array
                            items: {type: string}
                      dnsPolicy: {type: string}
                      enableServiceLinks: {type: boolean}
                      ephemeralContainers:
                        type: array
                        items:
                          type: object
                          required: [name]
                          properties:
                            args:
                              type: array
                              items: {type: string}
                            command:
                              type: array
                              items: {type: string}
                            env:
                              type: array
                              items:
                                type: object
                                required: [name]
                                properties:
                                  name: {type: string}
                                  value: {x-kubernetes-preserve-unknown-fields: true}
                                  valueFrom:
                                    type: object
                                    properties:
                                      configMapKeyRef:
                                        type: object
                                        required: [key]
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                      fieldRef:
                                        type: object
                                        required: [fieldPath]
                                        properties:
                                          apiVersion: {type: string}
                                          fieldPath: {type: string}
                                      fileKeyRef:
                                        type: object
                                        required: [volumeName, path, key]
                                        properties:
                                          key: {type: string}
                                          optional: {type: boolean}
                                          path: {type: string}
                                          volumeName: {type: string}
                                      resourceFieldRef:
                                        type: object
                                        required: [resource]
                                        properties:
                                          containerName: {type: string}
                                          divisor: {x-kubernetes-preserve-unknown-fields: true}
                                          resource: {type: string}
                                      secretKeyRef:
                                        type: object
                                        required: [key]
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                            envFrom:
                              type: array
                              items:
                                type: object
                                properties:
                                  configMapRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                                  prefix: {type: string}
                                  secretRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                            image: {type: string}
                            imagePullPolicy: {type: string}
                            lifecycle:
                              type: object
                              properties:
                                postStart:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            required: [name, value]
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      required: [seconds]
                                      properties:
                                        seconds: {type: integer, format: int64}
                                    tcpSocket:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                preStop:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            required: [name, value]
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      required: [seconds]
                                      properties:
                                        seconds: {type: integer, format: int64}
                                    tcpSocket:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                stopSignal: {type: string}
                            livenessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer, format: int32}
                                grpc:
                                  type: object
                                  required: [port]
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        required: [name, value]
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                tcpSocket:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                                timeoutSeconds: {type: integer, format: int32}
                            name: {type: string}
                            ports:
                              type: array
                              items:
                                type: object
                                required: [containerPort]
                                properties:
                                  containerPort: {type: integer, format: int32}
                                  hostIP: {type: string}
                                  hostPort: {type: integer, format: int32}
                                  name: {type: string}
                                  protocol: {type: string}
                            readinessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer, format: int32}
                                grpc:
                                  type: object
                                  required: [port]
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        required: [name, value]
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                tcpSocket:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                                timeoutSeconds: {type: integer, format: int32}
                            resizePolicy:
                              type: array
                              items:
                                type: object
                                required: [resourceName, restartPolicy]
                                properties:
                                  resourceName: {type: string}
                                  restartPolicy: {type: string}
                            resources:
                              type: object
                              properties:
                                claims:
                                  type: array
                                  items:
                                    type: object
                                    required: [name]
                                    properties:
                                      name: {type: string}
                                      request: {type: string}
                                limits:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                                requests:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                            restartPolicy: {type: string}
                            restartPolicyRules:
                              type: array
                              items:
                                type: object
                                required: [action]
                                properties:
                                  action: {type: string}
                                  exitCodes:
                                    type: object
                                    required: [operator]
                                    properties:
                                      operator: {type: string}
                                      values:
                                        type: array
                                        items: {type: integer, format: int32}
                            securityContext:
                              type: object
                              properties:
                                allowPrivilegeEscalation: {type: boolean}
                                appArmorProfile:
                                  type: object
                                  required: [type]
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                capabilities:
                                  type: object
                                  properties:
                                    add:
                                      type: array
                                      items: {type: string}
                                    drop:
                                      type: array
                                      items: {type: string}
                                privileged: {type: boolean}
                                procMount: {type: string}
                                readOnlyRootFilesystem: {type: boolean}
                                runAsGroup: {type: integer, format: int64}
                                runAsNonRoot: {type: boolean}
                                runAsUser: {type: integer, format: int64}
                                seLinuxOptions:
                                  type: object
                                  properties:
                                    level: {type: string}
                                    role: {type: string}
                                    type: {type: string}
                                    user: {type: string}
                                seccompProfile:
                                  type: object
                                  required: [type]
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                windowsOptions:
                                  type: object
                                  properties:
                                    gmsaCredentialSpec: {type: string}
                                    gmsaCredentialSpecName: {type: string}
                                    hostProcess: {type: boolean}
                                    runAsUserName: {type: string}
                            startupProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer, format: int32}
                                grpc:
                                  type: object
                                  required: [port]
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        required: [name, value]
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                tcpSocket:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                                timeoutSeconds: {type: integer, format: int32}
                            stdin: {type: boolean}
                            stdinOnce: {type: boolean}
                            targetContainerName: {type: string}
                            terminationMessagePath: {type: string}
                            terminationMessagePolicy: {type: string}
                            tty: {type: boolean}
                            volumeDevices:
                              type: array
                              items:
                                type: object
                                required: [name, devicePath]
                                properties:
                                  devicePath: {type: string}
                                  name: {type: string}
                            volumeMounts:
                              type: array
                              items:
                                type: object
                                required: [name, mountPath]
                                properties:
                                  mountPath: {type: string}
                                  mountPropagation: {type: string}
                                  name: {type: string}
                                  readOnly: {type: boolean}
                                  recursiveReadOnly: {type: string}
                                  subPath: {type: string}
                                  subPathExpr: {type: string}
                            workingDir: {type: string}
                      hostAliases:
                        type: array
                        items:
                          type: object
                          required: [ip]
                          properties:
                            hostnames:
                              type: array
                              items: {type: string}
                            ip: {type: string}
                      hostIPC: {type: boolean}
                      hostNetwork: {type: boolean}
                      hostPID: {type: boolean}
                      hostUsers: {type: boolean}
                      hostname: {type: string}
                      hostnameOverride: {type: string}
                      imagePullSecrets:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                      initContainers:
                        type: array
                        items:
                          type: object
                          required: [name]
                          properties:
                            args:
                              type: array
                              items: {type: string}
                            command:
                              type: array
                              items: {type: string}
                            env:
                              type: array
                              items:
                                type: object
                                required: [name]
                                properties:
                                  name: {type: string}
                                  value: {x-kubernetes-preserve-unknown-fields: true}
                                  valueFrom:
                                    type: object
                                    properties:
                                      configMapKeyRef:
                                        type: object
                                        required: [key]
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                      fieldRef:
                                        type: object
                                        required: [fieldPath]
                                        properties:
                                          apiVersion: {type: string}
                                          fieldPath: {type: string}
                                      fileKeyRef:
                                        type: object
                                        required: [volumeName, path, key]
                                        properties:
                                          key: {type: string}
                                          optional: {type: boolean}
                                          path: {type: string}
                                          volumeName: {type: string}
                                      resourceFieldRef:
                                        type: object
                                        required: [resource]
                                        properties:
                                          containerName: {type: string}
                                          divisor: {x-kubernetes-preserve-unknown-fields: true}
                                          resource: {type: string}
                                      secretKeyRef:
                                        type: object
                                        required: [key]
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                            envFrom:
                              type: array
                              items:
                                type: object
                                properties:
                                  configMapRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                                  prefix: {type: string}
                                  secretRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                            image: {type: string}
                            imagePullPolicy: {type: string}
                            lifecycle:
                              type: object
                              properties:
                                postStart:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            required: [name, value]
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      required: [seconds]
                                      properties:
                                        seconds: {type: integer, format: int64}
                                    tcpSocket:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                preStop:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            required: [name, value]
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      required: [seconds]
                                      properties:
                                        seconds: {type: integer, format: int64}
                                    tcpSocket:
                                      type: object
                                      required: [port]
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                stopSignal: {type: string}
                            livenessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer, format: int32}
                                grpc:
                                  type: object
                                  required: [port]
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        required: [name, value]
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                tcpSocket:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                                timeoutSeconds: {type: integer, format: int32}
                            name: {type: string}
                            ports:
                              type: array
                              items:
                                type: object
                                required: [containerPort]
                                properties:
                                  containerPort: {type: integer, format: int32}
                                  hostIP: {type: string}
                                  hostPort: {type: integer, format: int32}
                                  name: {type: string}
                                  protocol: {type: string}
                            readinessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer, format: int32}
                                grpc:
                                  type: object
                                  required: [port]
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        required: [name, value]
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                tcpSocket:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                                timeoutSeconds: {type: integer, format: int32}
                            resizePolicy:
                              type: array
                              items:
                                type: object
                                required: [resourceName, restartPolicy]
                                properties:
                                  resourceName: {type: string}
                                  restartPolicy: {type: string}
                            resources:
                              type: object
                              properties:
                                claims:
                                  type: array
                                  items:
                                    type: object
                                    required: [name]
                                    properties:
                                      name: {type: string}
                                      request: {type: string}
                                limits:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                                requests:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                            restartPolicy: {type: string}
                            restartPolicyRules:
                              type: array
                              items:
                                type: object
                                required: [action]
                                properties:
                                  action: {type: string}
                                  exitCodes:
                                    type: object
                                    required: [operator]
                                    properties:
                                      operator: {type: string}
                                      values:
                                        type: array
                                        items: {type: integer, format: int32}
                            securityContext:
                              type: object
                              properties:
                                allowPrivilegeEscalation: {type: boolean}
                                appArmorProfile:
                                  type: object
                                  required: [type]
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                capabilities:
                                  type: object
                                  properties:
                                    add:
                                      type: array
                                      items: {type: string}
                                    drop:
                                      type: array
                                      items: {type: string}
                                privileged: {type: boolean}
                                procMount: {type: string}
                                readOnlyRootFilesystem: {type: boolean}
                                runAsGroup: {type: integer, format: int64}
                                runAsNonRoot: {type: boolean}
                                runAsUser: {type: integer, format: int64}
                                seLinuxOptions:
                                  type: object
                                  properties:
                                    level: {type: string}
                                    role: {type: string}
                                    type: {type: string}
                                    user: {type: string}
                                seccompProfile:
                                  type: object
                                  required: [type]
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                windowsOptions:
                                  type: object
                                  properties:
                                    gmsaCredentialSpec: {type: string}
                                    gmsaCredentialSpecName: {type: string}
                                    hostProcess: {type: boolean}
                                    runAsUserName: {type: string}
                            startupProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer, format: int32}
                                grpc:
                                  type: object
                                  required: [port]
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        required: [name, value]
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                tcpSocket:
                                  type: object
                                  required: [port]
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                                timeoutSeconds: {type: integer, format: int32}
                            stdin: {type: boolean}
                            stdinOnce: {type: boolean}
                            terminationMessagePath: {type: string}
                            terminationMessagePolicy: {type: string}
                            tty: {type: boolean}
                            volumeDevices:
                              type: array
                              items:
                                type: object
                                required: [name, devicePath]
                                properties:
                                  devicePath: {type: string}
                                  name: {type: string}
                            volumeMounts:
                              type: array
                              items:
                                type: object
                                required: [name, mountPath]
                                properties:
                                  mountPath: {type: string}
                                  mountPropagation: {type: string}
                                  name: {type: string}
                                  readOnly: {type: boolean}
                                  recursiveReadOnly: {type: string}
                                  subPath: {type: string}
                                  subPathExpr: {type: string}
                            workingDir: {type: string}
                      nodeName: {type: string}
                      nodeSelector:
                        type: object
                        additionalProperties: {type: string}
                      os:
                        type: object
                        required: [name]
                        properties:
                          name: {type: string}
                      overhead:
                        type: object
                        additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                      preemptionPolicy: {type: string}
                      priority: {type: integer, format: int32}
                      priorityClassName: {type: string}
                      readinessGates:
                        type: array
                        items:
                          type: object
                          required: [conditionType]
                          properties:
                            conditionType: {type: string}
                      resourceClaims:
                        type: array
                        items:
                          type: object
                          required: [name]
                          properties:
                            name: {type: string}
                            resourceClaimName: {type: string}
                            resourceClaimTemplateName: {type: string}
                      resources:
                        type: object
                        properties:
                          claims:
                            type: array
                            items:
                              type: object
                              required: [name]
                              properties:
                                name: {type: string}
                                request: {type: string}
                          limits:
                            type: object
                            additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                          requests:
                            type: object
                            additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                      restartPolicy: {type: string}
                      runtimeClassName: {type: string}
                      schedulerName: {type: string}
                      schedulingGates:
                        type: array
                        items:
                          type: object
                          required: [name]
                          properties:
                            name: {type: string}
                      securityContext:
                        type: object
                        properties:
                          appArmorProfile:
                            type: object
                            required: [type]
                            properties:
                              localhostProfile: {type: string}
                              type: {type: string}
                          fsGroup: {type: integer, format: int64}
                          fsGroupChangePolicy: {type: string}
                          runAsGroup: {type: integer, format: int64}
                          runAsNonRoot: {type: boolean}
                          runAsUser: {type: integer, format: int64}
                          seLinuxChangePolicy: {type: string}
                          seLinuxOptions:
                            type: object
                            properties:
                              level: {type: string}
                              role: {type: string}
                              type: {type: string}
                              user: {type: string}
                          seccompProfile:
                            type: object
                            required: [type]
                            properties:
                              localhostProfile: {type: string}
                              type: {type: string}
                          supplementalGroups:
                            type: array
                            items: {type: integer, format: int64}
                          supplementalGroupsPolicy: {type: string}
                          sysctls:
                            type: array
                            items:
                              type: object
                              required: [name, value]
                              properties:
                                name: {type: string}
                                value: {type: string}
                          windowsOptions:
                            type: object
                            properties:
                              gmsaCredentialSpec: {type: string}
                              gmsaCredentialSpecName: {type: string}
                              hostProcess: {type: boolean}
                              runAsUserName: {type: string}
                      serviceAccount: {type: string}
                      serviceAccountName: {type: string}
                      setHostnameAsFQDN: {type: boolean}
                      shareProcessNamespace: {type: boolean}
                      subdomain: {type: string}
                      terminationGracePeriodSeconds: {type: integer, format: int64}
                      tolerations:
                        type: array
                        items:
                          type: object
                          properties:
                            effect: {type: string}
                            key: {type: string}
                            operator: {type: string}
                            tolerationSeconds: {type: integer, format: int64}
                            value: {type: string}
                      topologySpreadConstraints:
                        type: array
                        items:
                          type: object
                          required: [maxSkew, topologyKey, whenUnsatisfiable]
                          properties:
                            labelSelector:
                              type: object
                              properties:
                                matchExpressions:
                                  type: array
                                  items:
                                    type: object
                                    required: [key, operator]
                                    properties:
                                      key: {type: string}
                                      operator: {type: string}
                                      values:
                                        type: array
                                        items: {type: string}
                                matchLabels:
                                  type: object
                                  additionalProperties: {type: string}
                            matchLabelKeys:
                              type: array
                              items: {type: string}
                            maxSkew: {type: integer, format: int32}
                            minDomains: {type: integer, format: int32}
                            nodeAffinityPolicy: {type: string}
                            nodeTaintsPolicy: {type: string}
                            topologyKey: {type: string}
                            whenUnsatisfiable: {type: string}
                      volumes:
                        type: array
                        items:
                          type: object
                          required: [name]
                          properties:
                            awsElasticBlockStore:
                              type: object
                              required: [volumeID]
                              properties:
                                fsType: {type: string}
                                partition: {type: integer, format: int32}
                                readOnly: {type: boolean}
                                volumeID: {type: string}
                            azureDisk:
                              type: object
                              required: [diskName, diskURI]
                              properties:
                                cachingMode: {type: string}
                                diskName: {type: string}
                                diskURI: {type: string}
                                fsType: {type: string}
                                kind: {type: string}
                                readOnly: {type: boolean}
                            azureFile:
                              type: object
                              required: [secretName, shareName]
                              properties:
                                readOnly: {type: boolean}
                                secretName: {type: string}
                                shareName: {type: string}
                            cephfs:
                              type: object
                              required: [monitors]
                              properties:
                                monitors:
                                  type: array
                                  items: {type: string}
                                path: {type: string}
                                readOnly: {type: boolean}
                                secretFile: {type: string}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                user: {type: string}
                            cinder:
                              type: object
                              required: [volumeID]
                              properties:
                                fsType: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                volumeID: {type: string}
                            configMap:
                              type: object
                              properties:
                                defaultMode: {type: integer, format: int32}
                                items:
                                  type: array
                                  items:
                                    type: object
                                    required: [key, path]
                                    properties:
                                      key: {type: string}
                                      mode: {type: integer, format: int32}
                                      path: {type: string}
                                name: {type: string}
                                optional: {type: boolean}
                            csi:
                              type: object
                              required: [driver]
                              properties:
                                driver: {type: string}
                                fsType: {type: string}
                                nodePublishSecretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                readOnly: {type: boolean}
                                volumeAttributes:
                                  type: object
                                  additionalProperties: {type: string}
                            downwardAPI:
                              type: object
                              properties:
                                defaultMode: {type: integer, format: int32}
                                items:
                                  type: array
                                  items:
                                    type: object
                                    required: [path]
                                    properties:
                                      fieldRef:
                                        type: object
                                        required: [fieldPath]
                                        properties:
                                          apiVersion: {type: string}
                                          fieldPath: {type: string}
                                      mode: {type: integer, format: int32}
                                      path: {type: string}
                                      resourceFieldRef:
                                        type: object
                                        required: [resource]
                                        properties:
                                          containerName: {type: string}
                                          divisor: {x-kubernetes-preserve-unknown-fields: true}
                                          resource: {type: string}
                            emptyDir:
                              type: object
                              properties:
                                medium: {type: string}
                                sizeLimit: {x-kubernetes-preserve-unknown-fields: true}
                            ephemeral:
                              type: object
                              properties:
                                volumeClaimTemplate:
                                  type: object
                                  required: [spec]
                                  properties:
                                    metadata:
                                      type: object
                                      properties:
                                        annotations:
                                          type: object
                                          additionalProperties: {type: string}
                                        creationTimestamp: {type: string, format: date-time}
                                        deletionGracePeriodSeconds: {type: integer, format: int64}
                                        deletionTimestamp: {type: string, format: date-time}
                                        finalizers:
                                          type: array
                                          items: {type: string}
                                        generateName: {type: string}
                                        generation: {type: integer, format: int64}
                                        labels:
                                          type: object
                                          additionalProperties: {type: string}
                                        managedFields:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              apiVersion: {type: string}
                                              fieldsType: {type: string}
                                              fieldsV1: {x-kubernetes-preserve-unknown-fields: true}
                                              manager: {type: string}
                                              operation: {type: string}
                                              subresource: {type: string}
                                              time: {type: string, format: date-time}
                                        name: {type: string}
                                        namespace: {type: string}
                                        ownerReferences:
                                          type: array
                                          items:
                                            type: object
                                            required: [apiVersion, kind, name, uid]
                                            properties:
                                              apiVersion: {type: string}
                                              blockOwnerDeletion: {type: boolean}
                                              controller: {type: boolean}
                                              kind: {type: string}
                                              name: {type: string}
                                              uid: {type: string}
                                        resourceVersion: {type: string}
                                        selfLink: {type: string}
                                        uid: {type: string}
                                    spec:
                                      type: object
                                      properties:
                                        accessModes:
                                          type: array
                                          items: {type: string}
                                        dataSource:
                                          type: object
                                          required: [kind, name]
                                          properties:
                                            apiGroup: {type: string}
                                            kind: {type: string}
                                            name: {type: string}
                                        dataSourceRef:
                                          type: object
                                          required: [kind, name]
                                          properties:
                                            apiGroup: {type: string}
                                            kind: {type: string}
                                            name: {type: string}
                                            namespace: {type: string}
                                        resources:
                                          type: object
                                          properties:
                                            limits:
                                              type: object
                                              additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                                            requests:
                                              type: object
                                              additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                                        selector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                required: [key, operator]
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        storageClassName: {type: string}
                                        volumeAttributesClassName: {type: string}
                                        volumeMode: {type: string}
                                        volumeName: {type: string}
                            fc:
                              type: object
                              properties:
                                fsType: {type: string}
                                lun: {type: integer, format: int32}
                                readOnly: {type: boolean}
                                targetWWNs:
                                  type: array
                                  items: {type: string}
                                wwids:
                                  type: array
                                  items: {type: string}
                            flexVolume:
                              type: object
                              required: [driver]
                              properties:
                                driver: {type: string}
                                fsType: {type: string}
                                options:
                                  type: object
                                  additionalProperties: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                            flocker:
                              type: object
                              properties:
                                datasetName: {type: string}
                                datasetUUID: {type: string}
                            gcePersistentDisk:
                              type: object
                              required: [pdName]
                              properties:
                                fsType: {type: string}
                                partition: {type: integer, format: int32}
                                pdName: {type: string}
                                readOnly: {type: boolean}
                            gitRepo:
                              type: object
                              required: [repository]
                              properties:
                                directory: {type: string}
                                repository: {type: string}
                                revision: {type: string}
                            glusterfs:
                              type: object
                              required: [endpoints, path]
                              properties:
                                endpoints: {type: string}
                                path: {type: string}
                                readOnly: {type: boolean}
                            hostPath:
                              type: object
                              required: [path]
                              properties:
                                path: {type: string}
                                type: {type: string}
                            image:
                              type: object
                              properties:
                                pullPolicy: {type: string}
                                reference: {type: string}
                            iscsi:
                              type: object
                              required: [targetPortal, iqn, lun]
                              properties:
                                chapAuthDiscovery: {type: boolean}
                                chapAuthSession: {type: boolean}
                                fsType: {type: string}
                                initiatorName: {type: string}
                                iqn: {type: string}
                                iscsiInterface: {type: string}
                                lun: {type: integer, format: int32}
                                portals:
                                  type: array
                                  items: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                targetPortal: {type: string}
                            name: {type: string}
                            nfs:
                              type: object
                              required: [server, path]
                              properties:
                                path: {type: string}
                                readOnly: {type: boolean}
                                server: {type: string}
                            persistentVolumeClaim:
                              type: object
                              required: [claimName]
                              properties:
                                claimName: {type: string}
                                readOnly: {type: boolean}
                            photonPersistentDisk:
                              type: object
                              required: [pdID]
                              properties:
                                fsType: {type: string}
                                pdID: {type: string}
                            portworxVolume:
                              type: object
                              required: [volumeID]
                              properties:
                                fsType: {type: string}
                                readOnly: {type: boolean}
                                volumeID: {type: string}
                            projected:
                              type: object
                              properties:
                                defaultMode: {type: integer, format: int32}
                                sources:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      clusterTrustBundle:
                                        type: object
                                        required: [path]
                                        properties:
                                          labelSelector:
                                            type: object
                                            properties:
                                              matchExpressions:
                                                type: array
                                                items:
                                                  type: object
                                                  required: [key, operator]
                                                  properties:
                                                    key: {type: string}
                                                    operator: {type: string}
                                                    values:
                                                      type: array
                                                      items: {type: string}
                                              matchLabels:
                                                type: object
                                                additionalProperties: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                          path: {type: string}
                                          signerName: {type: string}
                                      configMap:
                                        type: object
                                        properties:
                                          items:
                                            type: array
                                            items:
                                              type: object
                                              required: [key, path]
                                              properties:
                                                key: {type: string}
                                                mode: {type: integer, format: int32}
                                                path: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                      downwardAPI:
                                        type: object
                                        properties:
                                          items:
                                            type: array
                                            items:
                                              type: object
                                              required: [path]
                                              properties:
                                                fieldRef:
                                                  type: object
                                                  required: [fieldPath]
                                                  properties:
                                                    apiVersion: {type: string}
                                                    fieldPath: {type: string}
                                                mode: {type: integer, format: int32}
                                                path: {type: string}
                                                resourceFieldRef:
                                                  type: object
                                                  required: [resource]
                                                  properties:
                                                    containerName: {type: string}
                                                    divisor: {x-kubernetes-preserve-unknown-fields: true}
                                                    resource: {type: string}
                                      podCertificate:
                                        type: object
                                        required: [signerName, keyType]
                                        properties:
                                          certificateChainPath: {type: string}
                                          credentialBundlePath: {type: string}
                                          keyPath: {type: string}
                                          keyType: {type: string}
                                          maxExpirationSeconds: {type: integer, format: int32}
                                          signerName: {type: string}
                                      secret:
                                        type: object
                                        properties:
                                          items:
                                            type: array
                                            items:
                                              type: object
                                              required: [key, path]
                                              properties:
                                                key: {type: string}
                                                mode: {type: integer, format: int32}
                                                path: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                      serviceAccountToken:
                                        type: object
                                        required: [path]
                                        properties:
                                          audience: {type: string}
                                          expirationSeconds: {type: integer, format: int64}
                                          path: {type: string}
                            quobyte:
                              type: object
                              required: [registry, volume]
                              properties:
                                group: {type: string}
                                readOnly: {type: boolean}
                                registry: {type: string}
                                tenant: {type: string}
                                user: {type: string}
                                volume: {type: string}
                            rbd:
                              type: object
                              required: [monitors, image]
                              properties:
                                fsType: {type: string}
                                image: {type: string}
                                keyring: {type: string}
                                monitors:
                                  type: array
                                  items: {type: string}
                                pool: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                user: {type: string}
                            scaleIO:
                              type: object
                              required: [gateway, system, secretRef]
                              properties:
                                fsType: {type: string}
                                gateway: {type: string}
                                protectionDomain: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                sslEnabled: {type: boolean}
                                storageMode: {type: string}
                                storagePool: {type: string}
                                system: {type: string}
                                volumeName: {type: string}
                            secret:
                              type: object
                              properties:
                                defaultMode: {type: integer, format: int32}
                                items:
                                  type: array
                                  items:
                                    type: object
                                    required: [key, path]
                                    properties:
                                      key: {type: string}
                                      mode: {type: integer, format: int32}
                                      path: {type: string}
                                optional: {type: boolean}
                                secretName: {type: string}
                            storageos:
                              type: object
                              properties:
                                fsType: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                volumeName: {type: string}
                                volumeNamespace: {type: string}
                            vsphereVolume:
                              type: object
                              required: [volumePath]
                              properties:
                                fsType: {type: string}
                                storagePolicyID: {type: string}
                                storagePolicyName: {type: string}
                                volumePath: {type: string}
                    description: A Kubernetes pod spec.
                  restartedAt: {type: string, maxLength: 1000, description: 'Change this, usually to the current time, to
                      replace all workers, such as after a Secret changes.'}
                  maxSurge:
                    x-kubernetes-int-or-string: true
                    description: 'Extra pods during a rollout: a number, or a percentage rounded up. Default: `25%`.'
                    minimum: 0
                    maxLength: 100
                    maximum: 10000
                    x-kubernetes-validations:
                    - {rule: 'type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || (self.matches(r''^([0-9]{1,3}%)$''))',
                      message: 'write a number, or a percentage like 25%', optionalOldSelf: true}
                  maxUnavailable:
                    x-kubernetes-int-or-string: true
                    description: 'Unavailable pods during a rollout: a number, or a percentage rounded down. If unset: 0,
                      or 1 while a quota has no room for an extra pod.'
                    minimum: 0
                    maxLength: 100
                    maximum: 10000
                    x-kubernetes-validations:
                    - {rule: 'type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || (self.matches(r''^([0-9]{1,3}%)$''))',
                      message: 'write a number, or a percentage like 25%', optionalOldSelf: true}
                  pendingTimeout:
                    x-kubernetes-int-or-string: true
                    description: 'A pod that is pending for this long, and has no scheduling gate, is replaced. 0 disables
                      it. Default: `10m`.'
                    minimum: 0
                    maxLength: 100
                    maximum: 315360000
                    x-kubernetes-validations:
                    - {rule: 'type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || (self.matches(r''^([0-9]+(\.[0-9]+)?|([0-9]+(\.[0-9]+)?(ms|[smhd]))+)$''))',
                      message: 'write a duration like 90, 90s, 5m or 1h30m', optionalOldSelf: true}
                  joinTimeout:
                    x-kubernetes-int-or-string: true
                    description: 'A pod that runs for this long with no worker joined is replaced. One that keeps failing
                      beside healthy pods gets 30s at most. 0 disables both. Default: `10m`.'
                    minimum: 0
                    maxLength: 100
                    maximum: 315360000
                    x-kubernetes-validations:
                    - {rule: 'type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || (self.matches(r''^([0-9]+(\.[0-9]+)?|([0-9]+(\.[0-9]+)?(ms|[smhd]))+)$''))',
                      message: 'write a duration like 90, 90s, 5m or 1h30m', optionalOldSelf: true}
                  memoryRecovery: {type: boolean, description: 'When a worker runs out of memory, try its tasks again one
                      at a time. Default: `true`.'}
                  maxMemory:
                    x-kubernetes-int-or-string: true
                    description: The most memory that one pod may be given, such as `16Gi`. If set, a task that runs out of
                      memory alone gets a larger pod.
                    minimum: 0
                    maxLength: 100
                    x-kubernetes-validations:
                    - {rule: 'type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || (self.matches(r''^((?i:\s*([0-9]*\.?[0-9]+(?:e\+?[0-9]{1,2})?)
                        *([kmgtp]i?|)b?\s*))$'') && !self.matches(r''^(0*\.0*[1-9][0-9]* *[bB]?)$''))', message: write a size
                        like 4GB or 4Gi, optionalOldSelf: true}
                  pausedTimeout:
                    x-kubernetes-int-or-string: true
                    description: 'A pod is drained and replaced once a worker in it has been paused for this long, with no
                      task finished and its memory not falling, unless its own results fill it. 0 disables it. Default: `5m`.'
                    minimum: 0
                    maxLength: 100
                    maximum: 315360000
                    x-kubernetes-validations:
                    - {rule: 'type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || (self.matches(r''^([0-9]+(\.[0-9]+)?|([0-9]+(\.[0-9]+)?(ms|[smhd]))+)$''))',
                      message: 'write a duration like 90, 90s, 5m or 1h30m', optionalOldSelf: true}
                  backups: {type: boolean, description: 'Keep a second copy of each result that cannot be computed again,
                      if another worker has room. Default: `true`.'}
                  preemptible: {type: boolean, description: 'Whether the pods may vanish, as on spot nodes. If so, their costly
                      results get a second copy, and they are not protected from node autoscalers. Unset, each pod goes by
                      its node''s labels.'}
                  useHistory: {type: boolean, description: 'Begin with what similar groups in this namespace have learnt,
                      and pass on what this one learns. Default: `true`.'}
                  handOverOnEviction: {type: boolean, description: 'Add a preStop hook and a grace period, so that an evicted
                      worker can move its results to others. Default: `true`.'}
                required: [spec]
                description: The default worker group.
              idleTimeout:
                x-kubernetes-int-or-string: true
                description: Take `idleAction` after this long with no running or waiting task. 0 disables it.
                default: 0
                minimum: 0
                maxLength: 100
                maximum: 315360000
                x-kubernetes-validations:
                - {rule: 'type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || (self.matches(r''^([0-9]+(\.[0-9]+)?|([0-9]+(\.[0-9]+)?(ms|[smhd]))+)$''))',
                  message: 'write a duration like 90, 90s, 5m or 1h30m', optionalOldSelf: true}
              idleAction:
                type: string
                description: 'Whether `idleTimeout` deletes the cluster, or sets `suspend`. Default: `Delete`.'
                enum: [Delete, Suspend]
              suspend: {type: boolean, description: 'While true, the cluster has no pods. Its tasks and results are lost;
                  `replicas` is kept.'}
              scale: {type: integer, description: 'The default group''s `replicas`, mirrored for `kubectl scale`. Leave it
                  unset.', minimum: 0, maximum: 10000}
              shutdownGracePeriod:
                x-kubernetes-int-or-string: true
                description: How long deleting or suspending the cluster waits for running work. 0 does not wait.
                minimum: 0
                maxLength: 100
                maximum: 315360000
                x-kubernetes-validations:
                - {rule: 'type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || (self.matches(r''^([0-9]+(\.[0-9]+)?|([0-9]+(\.[0-9]+)?(ms|[smhd]))+)$''))',
                  message: 'write a duration like 90, 90s, 5m or 1h30m', optionalOldSelf: true}
              onShutdown:
                type: string
                description: 'What follows `client.shutdown()`, or the scheduler''s own `--idle-timeout`. A job''s cluster
                  ignores it. Default: `Restart`.'
                enum: [Restart, Suspend, Delete]
              clientMessages:
                type: string
                description: 'What Dask clients are told on their standard error. `All` adds each resize. Default: `Problems`.'
                enum: [Problems, All, None]
              networkPolicy:
                type: object
                properties:
                  enabled: {type: boolean, description: 'Whether the cluster is closed to other namespaces. If unset it is,
                      unless it was already running with no policy, or has pods on the host network.'}
                  ingress:
                    type: array
                    items:
                      type: object
                      properties:
                        from:
                          type: array
                          items:
                            type: object
                            properties:
                              namespaceSelector:
                                type: object
                                properties:
                                  matchLabels:
                                    type: object
                                    additionalProperties: {type: string, maxLength: 32768}
                                  matchExpressions:
                                    type: array
                                    items:
                                      type: object
                                      properties:
                                        key: {type: string, maxLength: 32768}
                                        operator: {type: string, maxLength: 32768}
                                        values:
                                          type: array
                                          items: {type: string, maxLength: 32768}
                                      required: [key, operator]
                              podSelector:
                                type: object
                                properties:
                                  matchLabels:
                                    type: object
                                    additionalProperties: {type: string, maxLength: 32768}
                                  matchExpressions:
                                    type: array
                                    items:
                                      type: object
                                      properties:
                                        key: {type: string, maxLength: 32768}
                                        operator: {type: string, maxLength: 32768}
                                        values:
                                          type: array
                                          items: {type: string, maxLength: 32768}
                                      required: [key, operator]
                              ipBlock:
                                type: object
                                properties:
                                  cidr: {type: string, maxLength: 32768}
                                  except:
                                    type: array
                                    items: {type: string, maxLength: 32768}
                                required: [cidr]
                          description: Each has a `namespaceSelector`, with or without a `podSelector`, or an `ipBlock`.
                        ports:
                          type: array
                          items:
                            type: object
                            properties:
                              port: {x-kubernetes-int-or-string: true, maxLength: 15}
                              endPort: {type: integer}
                              protocol: {type: string, maxLength: 32768}
                          description: 'Each has a `port`: a number, or a name such as `http-dashboard`. All ports if empty.'
                      required: [from]
                    description: Who else is admitted, written as in a NetworkPolicy.
                    maxItems: 100
                description: Who can reach the scheduler and the workers, besides this namespace and the operator.
            required: [scheduler, worker]
          status:
            type: object
            properties:
              observedGeneration: {type: integer, description: The generation that this status describes.}
              conditions:
                type: array
                items:
                  type: object
                  properties:
                    type: {type: string, maxLength: 32768}
                    status: {type: string, maxLength: 32768}
                    reason: {type: string, maxLength: 32768}
                    message: {type: string, maxLength: 32768}
                    lastTransitionTime: {type: string, format: date-time}
                    observedGeneration: {type: integer}
                  required: [type, status]
                description: Standard Kubernetes conditions.
              phase: {type: string, maxLength: 32768, description: '`Pending`, then `Running` once the children exist; `Error`
                  for an invalid spec.'}
              replicas: {type: integer, description: The number of worker Deployments in the default group.}
              joinedReplicas: {type: integer, description: 'The number of pods, in all groups, whose workers have joined.'}
              selector: {type: string, maxLength: 32768, description: 'Selects the default group''s pods, for the scale subresource.'}
              idleDeletionTime: {type: string, format: date-time, description: When `idleTimeout` will delete or suspend the
                  cluster.}
              scheduler:
                type: object
                properties:
                  instance: {type: string, maxLength: 32768, description: The scheduler's pod and restart count. Empty once
                      that process has ended.}
                  specHash: {type: string, maxLength: 32768, description: The hash of the spec that the scheduler was created
                      from.}
                  lostTime: {type: string, format: date-time, description: When a scheduler was last lost. Cleared after a
                      day.}
                  loss: {type: string, maxLength: 32768, description: A description of the tasks and results that were lost
                      with it.}
                description: The scheduler that last answered.
        x-kubernetes-validations:
        - {rule: 'oldSelf.hasValue() || self.metadata.name.matches(''^[a-z]([-a-z0-9]{0,51}[a-z0-9])?$'')', message: 'the
            name must have at most 53 characters of a-z, 0-9 and ''-'' and start with a letter, because <name>-scheduler becomes
            a Service''s name', optionalOldSelf: true}
