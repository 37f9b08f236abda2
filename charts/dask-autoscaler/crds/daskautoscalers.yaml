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
                description: How long a requested removal waits for tasks, shuffles and results. 10m if unset.
                minimum: 0
                x-kubernetes-validations:
                - {rule: 'type(self) == int || self.matches(''^([0-9.]+|([0-9.]+(ms|[smhd]))+)$'')', message: 'write a duration
                    like 90, 90s, 5m or 1h30m'}
              fallback:
                type: string
                description: 'What a requested removal does once the scheduler has been unusable for 30s: `LIFO` (if unset)
                  removes the newest pods, `Never` waits.'
                enum: [LIFO, Never]
              minimum: {type: integer, description: The fewest pods., default: 0, minimum: 0, maximum: 10000}
              maximum: {type: integer, description: 'The most pods, up to 10,000. If unset: 100, or `minimum` if that is more.',
                minimum: 0}
              minimumWhileConnected: {type: integer, description: 'The fewest pods while a client is connected. At 1, `scatter`
                  works on an empty cluster.', minimum: 0, maximum: 10000}
              optimizeFor:
                type: string
                description: 'How bold the guesses are: how readily pods are added, and how long idle ones stay. Default:
                  `Balanced`.'
                enum: [Cost, Balanced, Speed]
              targetDuration:
                x-kubernetes-int-or-string: true
                description: 'Add pods until the work would take this long. `auto` adds those that would be busy for most
                  of their start-up time. Default: `auto`.'
                minimum: 0
                x-kubernetes-validations:
                - {rule: 'type(self) == int || self.matches(''^(auto|[0-9.]+|([0-9.]+(ms|[smhd]))+)$'')', message: 'write
                    auto, or a duration like 90, 90s, 5m or 1h30m'}
              scaleDownDelay:
                x-kubernetes-int-or-string: true
                description: 'How long a pod must be surplus before it goes. `auto` is about its start-up time, within 10s
                  to 5m. Default: `auto`.'
                minimum: 0
                x-kubernetes-validations:
                - {rule: 'type(self) == int || self.matches(''^(auto|[0-9.]+|([0-9.]+(ms|[smhd]))+)$'')', message: 'write
                    auto, or a duration like 90, 90s, 5m or 1h30m'}
              dataScaleDownDelay:
                x-kubernetes-int-or-string: true
                description: 'The same, for a pod that holds results. `auto` adds a second for each MB, up to 5m in all. Default:
                  `auto`.'
                minimum: 0
                x-kubernetes-validations:
                - {rule: 'type(self) == int || self.matches(''^(auto|[0-9.]+|([0-9.]+(ms|[smhd]))+)$'')', message: 'write
                    auto, or a duration like 90, 90s, 5m or 1h30m'}
              startupTime:
                x-kubernetes-int-or-string: true
                description: How long a pod takes to start and join, until that has been measured.
                minimum: 0
                x-kubernetes-validations:
                - {rule: 'type(self) == int || self.matches(''^([0-9.]+|([0-9.]+(ms|[smhd]))+)$'')', message: 'write a duration
                    like 90, 90s, 5m or 1h30m'}
              shuffleWait:
                x-kubernetes-int-or-string: true
                description: 'The longest that a P2P shuffle''s start is held for pods on their way. 0 is never. Default:
                  `5m`.'
                minimum: 0
                x-kubernetes-validations:
                - {rule: 'type(self) == int || self.matches(''^([0-9.]+|([0-9.]+(ms|[smhd]))+)$'')', message: 'write a duration
                    like 90, 90s, 5m or 1h30m'}
              maxStepUp: {type: integer, description: The most pods added in 5s. No cap if unset., minimum: 1, maximum: 10000}
              maxStepDown: {type: integer, description: The most pods removed in 5s. No cap if unset., minimum: 1, maximum: 10000}
              mode:
                type: string
                description: '`Recommend` reports decisions and changes nothing. Default: `Auto`.'
                enum: [Auto, Recommend]
              workerProcesses: {type: integer, description: 'Worker processes in a pod, in place of the number detected.',
                minimum: 1, maximum: 10000}
              workerThreads: {type: integer, description: 'Threads in each worker process, in place of the number detected.',
                minimum: 1, maximum: 10000}
              workerMemory: {x-kubernetes-int-or-string: true, description: 'Memory of each worker process, such as `4GB`,
                  in place of that detected.'}
              workerResources:
                type: object
                additionalProperties: {type: number}
                description: Dask resources of each worker process, in place of those detected.
              cluster: {type: string, description: 'The DaskCluster, in this namespace.'}
              workerGroup: {type: string, description: The DaskWorkerGroup to size. `<cluster>-default` if unset.}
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
                    type: {type: string}
                    status: {type: string}
                    reason: {type: string}
                    message: {type: string}
                    lastTransitionTime: {type: string, format: date-time}
                    observedGeneration: {type: integer}
                  required: [type, status]
                description: Standard Kubernetes conditions.
              workerGroup: {type: string, description: The group that it sizes.}
              currentReplicas: {type: integer, description: The group's size.}
              desiredReplicas: {type: integer, description: The size that it wants.}
              maximum: {type: integer, description: The maximum in force.}
              reason: {type: string, description: 'Why, in words.'}
