---
# Generated from the models in dask_operator.resources by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: daskautoscalers.kubernetes.dask.org}
spec:
  group: kubernetes.dask.org
  scope: Namespaced
  names:
    kind: DaskAutoscaler
    plural: daskautoscalers
    singular: daskautoscaler
    categories: [dask]
  versions:
  - name: v1
    served: true
    storage: true
    additionalPrinterColumns:
    - {name: Cluster, type: string, jsonPath: .spec.cluster}
    - {name: Minimum, type: integer, jsonPath: .spec.minimum}
    - {name: Maximum, type: integer, jsonPath: .spec.maximum}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    - {name: Current, type: integer, jsonPath: .status.currentReplicas}
    - {name: Desired, type: integer, jsonPath: .status.desiredReplicas}
    - {name: Reason, type: string, jsonPath: .status.reason}
    subresources:
      status: {}
    schema:
      openAPIV3Schema:
        type: object
        description: Sizes one worker group to its load.
        required: [spec]
        properties:
          spec:
            type: object
            properties:
              drainTimeout:
                x-kubernetes-int-or-string: true
                description: How long a scale-down, or each pod of a rollout, waits for tasks, shuffles and results. If unset,
                  a scale-down waits 10m, and a rollout has no deadline.
                minimum: 0
                maxLength: 100
                maximum: 315360000
                x-kubernetes-validations:
                - {rule: 'type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || (self.matches(r''^([0-9]+(\.[0-9]+)?|([0-9]+(\.[0-9]+)?(ms|[smhd]))+)$''))',
                  message: 'write a duration like 90, 90s, 5m or 1h30m', optionalOldSelf: true}
              fallback:
                type: string
                description: 'What a removal with a deadline does once the scheduler has been unusable for 30s: `LIFO` (if
                  unset) removes the newest pods, `Never` waits.'
                enum: [LIFO, Never]
              minimum: {type: integer, description: The fewest pods., default: 0, minimum: 0, maximum: 10000}
              maximum: {type: integer, description: 'The most pods, up to 10,000. If unset: 100, or `minimum` if that is more.',
                minimum: 0}
              minimumWhileConnected: {type: integer, description: The fewest pods while a client is connected., minimum: 0,
                maximum: 10000}
              optimizeFor:
                type: string
                description: 'How readily pods are added, and how long idle ones are kept. Default: `Balanced`.'
                enum: [Cost, Balanced, Speed]
              targetDuration:
                x-kubernetes-int-or-string: true
                description: 'Add pods until the remaining work would take this long. `auto` adds a pod if it would be busy
                  for most of the time that it takes to start. Default: `auto`.'
                minimum: 1
                maxLength: 100
                maximum: 315360000
                x-kubernetes-validations:
                - {rule: 'type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || (self.matches(r''^(auto|[0-9]+(\.[0-9]+)?|([0-9]+(\.[0-9]+)?(ms|[smhd]))+)$''))',
                  message: 'write auto, or a duration like 90, 90s, 5m or 1h30m', optionalOldSelf: true}
              scaleDownDelay:
                x-kubernetes-int-or-string: true
                description: 'How long a pod must be unneeded before it is removed. `auto` is about its start-up time, from
                  10s to 5m. Default: `auto`.'
                minimum: 0
                maxLength: 100
                maximum: 315360000
                x-kubernetes-validations:
                - {rule: 'type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || (self.matches(r''^(auto|[0-9]+(\.[0-9]+)?|([0-9]+(\.[0-9]+)?(ms|[smhd]))+)$''))',
                  message: 'write auto, or a duration like 90, 90s, 5m or 1h30m', optionalOldSelf: true}
              dataScaleDownDelay:
                x-kubernetes-int-or-string: true
                description: 'The scale-down delay of a pod that holds results. `auto` adds a second for each MB, up to 5m
                  in all. Default: `auto`.'
                minimum: 0
                maxLength: 100
                maximum: 315360000
                x-kubernetes-validations:
                - {rule: 'type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || (self.matches(r''^(auto|[0-9]+(\.[0-9]+)?|([0-9]+(\.[0-9]+)?(ms|[smhd]))+)$''))',
                  message: 'write auto, or a duration like 90, 90s, 5m or 1h30m', optionalOldSelf: true}
              startupTime:
                x-kubernetes-int-or-string: true
                description: How long a pod takes to start and join. Used until that has been measured.
                minimum: 0
                maxLength: 100
                maximum: 315360000
                x-kubernetes-validations:
                - {rule: 'type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || (self.matches(r''^([0-9]+(\.[0-9]+)?|([0-9]+(\.[0-9]+)?(ms|[smhd]))+)$''))',
                  message: 'write a duration like 90, 90s, 5m or 1h30m', optionalOldSelf: true}
              provisionTimeout:
                x-kubernetes-int-or-string: true
                description: 'How long a pod may wait for a node before its work passes to another group. 0 is never. Default:
                  `3m`.'
                minimum: 0
                maxLength: 100
                maximum: 315360000
                x-kubernetes-validations:
                - {rule: 'type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || (self.matches(r''^([0-9]+(\.[0-9]+)?|([0-9]+(\.[0-9]+)?(ms|[smhd]))+)$''))',
                  message: 'write a duration like 90, 90s, 5m or 1h30m', optionalOldSelf: true}
              shuffleWait:
                x-kubernetes-int-or-string: true
                description: 'The longest that a P2P shuffle waits for pods that are starting. 0 disables it. Default: `5m`.'
                minimum: 0
                maxLength: 100
                maximum: 315360000
                x-kubernetes-validations:
                - {rule: 'type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || (self.matches(r''^([0-9]+(\.[0-9]+)?|([0-9]+(\.[0-9]+)?(ms|[smhd]))+)$''))',
                  message: 'write a duration like 90, 90s, 5m or 1h30m', optionalOldSelf: true}
              holdForClients:
                x-kubernetes-int-or-string: true
                description: 'The longest that a `scatter` waits for a pod, and that pods are kept for joblib, `wait_for_workers`
                  or results that a client has located. 0 disables all of these. Default: `30m`.'
                minimum: 0
                maxLength: 100
                maximum: 315360000
                x-kubernetes-validations:
                - {rule: 'type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || (self.matches(r''^([0-9]+(\.[0-9]+)?|([0-9]+(\.[0-9]+)?(ms|[smhd]))+)$''))',
                  message: 'write a duration like 90, 90s, 5m or 1h30m', optionalOldSelf: true}
              maxStepUp: {type: integer, description: The most pods added in 5s. No cap if unset., minimum: 1, maximum: 10000}
              maxStepDown: {type: integer, description: The most pods removed in 5s. No cap if unset., minimum: 1, maximum: 10000}
              mode:
                type: string
                description: '`Recommend` reports decisions and changes nothing. Default: `Auto`.'
                enum: [Auto, Recommend]
              workerProcesses: {type: integer, description: Worker processes in a pod. Overrides the detected number., minimum: 1,
                maximum: 10000}
              workerThreads: {type: integer, description: Threads in each worker process. Overrides the detected number.,
                minimum: 1, maximum: 10000}
              workerMemory:
                x-kubernetes-int-or-string: true
                description: Memory of each worker process, such as `4GB`. Overrides the detected limit.
                minimum: 0
                maxLength: 100
                x-kubernetes-validations:
                - {rule: 'type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || (self.matches(r''^((?i:\s*([0-9]*\.?[0-9]+(?:e\+?[0-9]{1,2})?)
                    *([kmgtp]i?|)b?\s*))$'') && !self.matches(r''^(0*\.0*[1-9][0-9]* *[bB]?)$''))', message: write a size
                    like 4GB or 4Gi, optionalOldSelf: true}
              workerResources:
                type: object
                additionalProperties: {type: number, minimum: 0}
                description: Dask resources of each worker process. Overrides the detected ones.
                maxProperties: 1000
              cluster: {type: string, maxLength: 253, description: 'The DaskCluster, in this namespace.'}
              workerGroup: {type: string, maxLength: 253, description: The DaskWorkerGroup to size. `<cluster>-default` if
                  unset.}
              priority: {type: integer, description: 'Of the groups that suit a task equally, the one with the highest priority
                  grows first. 0 if unset.'}
              clusterMaximum: {type: integer, description: 'The most pods of this group and the autoscaled groups of equal
                  or higher priority, together.', minimum: 0, maximum: 10000}
              clusterMemory:
                x-kubernetes-int-or-string: true
                description: The most memory that the workers in those pods may have in all, larger pods included.
                minimum: 0
                maxLength: 100
                x-kubernetes-validations:
                - {rule: 'type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || (self.matches(r''^((?i:\s*([0-9]*\.?[0-9]+(?:e\+?[0-9]{1,2})?)
                    *([kmgtp]i?|)b?\s*))$'') && !self.matches(r''^(0*\.0*[1-9][0-9]* *[bB]?)$''))', message: write a size
                    like 4GB or 4Gi, optionalOldSelf: true}
            required: [cluster]
            x-kubernetes-validations:
            - {rule: '!has(self.minimum) || !has(self.maximum) || self.minimum <= self.maximum', message: minimum must not
                be above maximum}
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
              workerGroup: {type: string, maxLength: 32768, description: The DaskWorkerGroup that this autoscaler sizes.}
              currentReplicas: {type: integer, description: The group's current `replicas`.}
              desiredReplicas: {type: integer, description: The number of pods that the autoscaler wants.}
              maximum: {type: integer, description: 'The maximum in effect, which is the default if the spec has none.'}
              reason: {type: string, maxLength: 32768, description: Why the group has this size.}
