---
# Generated from the models in dask_operator.resources by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: daskusagerecords.kubernetes.dask.org}
spec:
  group: kubernetes.dask.org
  scope: Namespaced
  names: {kind: DaskUsageRecord, plural: daskusagerecords, singular: daskusagerecord}
  versions:
  - name: v1
    served: true
    storage: true
    additionalPrinterColumns:
    - {name: Cluster, type: string, jsonPath: .spec.cluster}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    subresources: {}
    schema:
      openAPIV3Schema:
        type: object
        description: What one worker group has used, and why its size changed. The operator writes it.
        required: [spec]
        properties:
          spec:
            type: object
            properties:
              cluster: {type: string, maxLength: 32768, description: The DaskCluster or DaskJob that had the group. Empty
                  in a namespace's history.}
              record: {type: object, description: Read by `dask-autoscaler report`., x-kubernetes-preserve-unknown-fields: true}
            required: [cluster, record]
