# Written by scripts/generate_crds.py.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: launcherpopulationpolicies.fma.llm-d.ai}
spec:
  group: fma.llm-d.ai
  scope: Namespaced
  names:
    kind: LauncherPopulationPolicy
    plural: launcherpopulationpolicies
    singular: launcherpopulationpolicy
    shortNames: [lpp]
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - {name: Nodes, type: integer, jsonPath: .status.nodes}
    - {name: Wanted, type: integer, jsonPath: .status.wanted}
    - {name: Ready, type: integer, jsonPath: .status.ready}
    - {name: Bound, type: integer, jsonPath: .status.bound}
    - {name: Up-to-date, type: integer, jsonPath: .status.upToDate}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    - {name: Error, type: string, jsonPath: '.status.errors[0]', priority: 1}
    schema:
      openAPIV3Schema:
        description: Which nodes, and how many launchers on each.
        type: object
        properties:
          apiVersion: {type: string}
          kind: {type: string}
          metadata: {type: object}
          spec:
            description: Which nodes, and how many launchers on each.
            type: object
            properties:
              enhancedNodeSelector:
                description: A node is selected if its labels match and every range holds.
                type: object
                properties:
                  labelSelector:
                    description: Empty selects every node.
                    type: object
                    properties:
                      matchLabels:
                        type: object
                        additionalProperties: {type: string}
                      matchExpressions:
                        type: array
                        items:
                          type: object
                          properties:
                            key: {type: string}
                            operator: {type: string}
                            values:
                              type: array
                              items: {type: string}
                    x-kubernetes-map-type: atomic
                  allocatableResources:
                    description: By resource name, or accelerator.fma.llm-d.ai/<class>.
                    type: object
                    additionalProperties:
                      description: An inclusive range. The node must have the resource.
                      type: object
                      properties:
                        min:
                          anyOf:
                          - {type: integer}
                          - {type: string}
                          x-kubernetes-int-or-string: true
                          pattern: ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+\.?[0-9]*|\.[0-9]+))?$
                        max:
                          anyOf:
                          - {type: integer}
                          - {type: string}
                          x-kubernetes-int-or-string: true
                          pattern: ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+\.?[0-9]*|\.[0-9]+))?$
                required: [labelSelector]
              countForLauncher:
                description: Where entries or policies overlap, the largest count wins.
                type: array
                items:
                  description: The launchers of one config.
                  type: object
                  properties:
                    launcherConfigName: {description: A LauncherConfig in this namespace., type: string}
                    launcherCount: {description: Launchers on each selected node., type: integer, format: int32}
                  required: [launcherConfigName, launcherCount]
            required: [enhancedNodeSelector, countForLauncher]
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
              warnings:
                description: What works, but perhaps not as intended.
                type: array
                items: {type: string}
              observedOptions:
                description: The annotations that this status reflects.
                type: array
                items: {type: string}
              conditions:
                type: array
                items:
                  description: Ready comes first. While it is False, either Reconciling or Stalled is True.
                  type: object
                  properties:
                    type: {type: string}
                    status: {type: string}
                    reason: {type: string}
                    message: {type: string}
                    observedGeneration: {type: integer, format: int64}
                    lastTransitionTime: {type: string, format: date-time}
                  required: [type, status]
              nodes: {description: Nodes that it applies to., type: integer, format: int64}
              wanted: {description: Launchers that it calls for., type: integer, format: int64}
              ready: {description: 'Launchers that are Ready, and either bound or up to date.', type: integer, format: int64}
              bound: {description: Launchers that serve a requester., type: integer, format: int64}
              upToDate: {description: Launchers of the current template., type: integer, format: int64}
