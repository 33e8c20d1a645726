# Written by scripts/generate_crds.py.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: inferenceserverconfigs.fma.llm-d.ai}
spec:
  group: fma.llm-d.ai
  scope: Namespaced
  names:
    kind: InferenceServerConfig
    plural: inferenceserverconfigs
    singular: inferenceserverconfig
    shortNames: [isc]
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        description: A model server, and the kind of launcher that runs it.
        type: object
        properties:
          apiVersion: {type: string}
          kind: {type: string}
          metadata: {type: object}
          spec:
            description: A model server, and the kind of launcher that runs it.
            type: object
            properties:
              launcherConfigName: {description: The LauncherConfig that its requesters need., type: string}
              modelServerConfig:
                description: How the model is served. Any edit here makes FMA delete its sleepers.
                type: object
                properties:
                  port: {description: The port that the server listens on., type: integer, format: int32, minimum: 1, maximum: 65535}
                  options: {description: The server's command-line options., type: string}
                  env_vars:
                    type: object
                    additionalProperties: {type: string}
                  labels:
                    type: object
                    additionalProperties: {type: string}
                  annotations:
                    type: object
                    additionalProperties: {type: string}
                x-kubernetes-preserve-unknown-fields: true
            required: [launcherConfigName, modelServerConfig]
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: Written by the controller.
            type: object
            properties:
              observedGeneration: {description: The generation that this status describes., type: integer, format: int64}
              errors:
                description: What is wrong, if anything.
                type: array
                items: {type: string}
        required: [spec]
