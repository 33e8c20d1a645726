# Written by scripts/generate_crds.py.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: launcherconfigs.fma.llm-d.ai}
spec:
  group: fma.llm-d.ai
  scope: Namespaced
  names:
    kind: LauncherConfig
    plural: launcherconfigs
    singular: launcherconfig
    shortNames: [lcfg]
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
        description: What a launcher looks like.
        type: object
        properties:
          apiVersion: {type: string}
          kind: {type: string}
          metadata: {type: object}
          spec:
            description: What a launcher looks like.
            type: object
            properties:
              maxInstances: {description: The most model instances that one launcher holds., type: integer, format: int32,
                minimum: 1}
              inferencePorts:
                description: The ports for its models. FMA v0.8.0 and later take them from here.
                type: array
                items: {type: integer, format: int32, minimum: 1, maximum: 65535}
                x-kubernetes-list-type: set
                x-kubernetes-validations:
                - {rule: '!(8001 in self)', message: port 8001 is the launcher's own}
              podTemplate:
                description: Any edit here replaces the idle launchers.
                type: object
                properties:
                  metadata:
                    description: Copied to each launcher.
                    type: object
                    properties:
                      labels:
                        type: object
                        additionalProperties: {type: string}
                      annotations:
                        type: object
                        additionalProperties: {type: string}
                  spec:
                    description: A Pod spec with a container named inference-server.
                    type: object
                    properties:
                      volumes:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                            hostPath:
                              type: object
                              properties:
                                path: {type: string}
                                type: {type: string}
                            emptyDir:
                              type: object
                              properties:
                                medium: {type: string}
                                sizeLimit:
                                  anyOf:
                                  - {type: integer}
                                  - {type: string}
                                  x-kubernetes-int-or-string: true
                                  pattern: ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+\.?[0-9]*|\.[0-9]+))?$
                            gcePersistentDisk:
                              type: object
                              properties:
                                pdName: {type: string}
                                fsType: {type: string}
                                partition: {type: integer, format: int32}
                                readOnly: {type: boolean}
                            awsElasticBlockStore:
                              type: object
                              properties:
                                volumeID: {type: string}
                                fsType: {type: string}
                                partition: {type: integer, format: int32}
                                readOnly: {type: boolean}
                            gitRepo:
                              type: object
                              properties:
                                repository: {type: string}
                                revision: {type: string}
                                directory: {type: string}
                            secret:
                              type: object
                              properties:
                                secretName: {type: string}
                                items:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      key: {type: string}
                                      path: {type: string}
                                      mode: {type: integer, format: int32}
                                defaultMode: {type: integer, format: int32}
                                optional: {type: boolean}
                            nfs:
                              type: object
                              properties:
                                server: {type: string}
                                path: {type: string}
                                readOnly: {type: boolean}
                            iscsi:
                              type: object
                              properties:
                                targetPortal: {type: string}
                                iqn: {type: string}
                                lun: {type: integer, format: int32}
                                iscsiInterface: {type: string, default: default}
                                fsType: {type: string}
                                readOnly: {type: boolean}
                                portals:
                                  type: array
                                  items: {type: string}
                                chapAuthDiscovery: {type: boolean}
                                chapAuthSession: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                initiatorName: {type: string}
                            glusterfs:
                              type: object
                              properties:
                                endpoints: {type: string}
                                path: {type: string}
                                readOnly: {type: boolean}
                            persistentVolumeClaim:
                              type: object
                              properties:
                                claimName: {type: string}
                                readOnly: {type: boolean}
                            rbd:
                              type: object
                              properties:
                                monitors:
                                  type: array
                                  items: {type: string}
                                image: {type: string}
                                fsType: {type: string}
                                pool: {type: string, default: rbd}
                                user: {type: string, default: admin}
                                keyring: {type: string, default: /etc/ceph/keyring}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                readOnly: {type: boolean}
                            flexVolume:
                              type: object
                              properties:
                                driver: {type: string}
                                fsType: {type: string}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                readOnly: {type: boolean}
                                options:
                                  type: object
                                  additionalProperties: {type: string}
                            cinder:
                              type: object
                              properties:
                                volumeID: {type: string}
                                fsType: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                            cephfs:
                              type: object
                              properties:
                                monitors:
                                  type: array
                                  items: {type: string}
                                path: {type: string}
                                user: {type: string}
                                secretFile: {type: string}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                readOnly: {type: boolean}
                            flocker:
                              type: object
                              properties:
                                datasetName: {type: string}
                                datasetUUID: {type: string}
                            downwardAPI:
                              type: object
                              properties:
                                items:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      path: {type: string}
                                      fieldRef:
                                        type: object
                                        properties:
                                          apiVersion: {type: string}
                                          fieldPath: {type: string}
                                      resourceFieldRef:
                                        type: object
                                        properties:
                                          containerName: {type: string}
                                          resource: {type: string}
                                          divisor:
                                            anyOf:
                                            - {type: integer}
                                            - {type: string}
                                            x-kubernetes-int-or-string: true
                                            pattern: ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+\.?[0-9]*|\.[0-9]+))?$
                                      mode: {type: integer, format: int32}
                                defaultMode: {type: integer, format: int32}
                            fc:
                              type: object
                              properties:
                                targetWWNs:
                                  type: array
                                  items: {type: string}
                                lun: {type: integer, format: int32}
                                fsType: {type: string}
                                readOnly: {type: boolean}
                                wwids:
                                  type: array
                                  items: {type: string}
                            azureFile:
                              type: object
                              properties:
                                secretName: {type: string}
                                shareName: {type: string}
                                readOnly: {type: boolean}
                            configMap:
                              type: object
                              properties:
                                name: {type: string}
                                items:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      key: {type: string}
                                      path: {type: string}
                                      mode: {type: integer, format: int32}
                                defaultMode: {type: integer, format: int32}
                                optional: {type: boolean}
                            vsphereVolume:
                              type: object
                              properties:
                                volumePath: {type: string}
                                fsType: {type: string}
                                storagePolicyName: {type: string}
                                storagePolicyID: {type: string}
                            quobyte:
                              type: object
                              properties:
                                registry: {type: string}
                                volume: {type: string}
                                readOnly: {type: boolean}
                                user: {type: string}
                                group: {type: string}
                                tenant: {type: string}
                            azureDisk:
                              type: object
                              properties:
                                diskName: {type: string}
                                diskURI: {type: string}
                                cachingMode: {type: string}
                                fsType: {type: string, default: ext4}
                                readOnly: {type: boolean, default: false}
                                kind: {type: string}
                            photonPersistentDisk:
                              type: object
                              properties:
                                pdID: {type: string}
                                fsType: {type: string}
                            projected:
                              type: object
                              properties:
                                sources:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      secret:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          items:
                                            type: array
                                            items:
                                              type: object
                                              properties:
                                                key: {type: string}
                                                path: {type: string}
                                                mode: {type: integer, format: int32}
                                          optional: {type: boolean}
                                      downwardAPI:
                                        type: object
                                        properties:
                                          items:
                                            type: array
                                            items:
                                              type: object
                                              properties:
                                                path: {type: string}
                                                fieldRef:
                                                  type: object
                                                  properties:
                                                    apiVersion: {type: string}
                                                    fieldPath: {type: string}
                                                resourceFieldRef:
                                                  type: object
                                                  properties:
                                                    containerName: {type: string}
                                                    resource: {type: string}
                                                    divisor:
                                                      anyOf:
                                                      - {type: integer}
                                                      - {type: string}
                                                      x-kubernetes-int-or-string: true
                                                      pattern: ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+\.?[0-9]*|\.[0-9]+))?$
                                                mode: {type: integer, format: int32}
                                      configMap:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          items:
                                            type: array
                                            items:
                                              type: object
                                              properties:
                                                key: {type: string}
                                                path: {type: string}
                                                mode: {type: integer, format: int32}
                                          optional: {type: boolean}
                                      serviceAccountToken:
                                        type: object
                                        properties:
                                          audience: {type: string}
                                          expirationSeconds: {type: integer, format: int64}
                                          path: {type: string}
                                      clusterTrustBundle:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          signerName: {type: string}
                                          labelSelector:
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
                                          optional: {type: boolean}
                                          path: {type: string}
                                      podCertificate:
                                        type: object
                                        properties:
                                          signerName: {type: string}
                                          keyType: {type: string}
                                          maxExpirationSeconds: {type: integer, format: int32}
                                          credentialBundlePath: {type: string}
                                          keyPath: {type: string}
                                          certificateChainPath: {type: string}
                                defaultMode: {type: integer, format: int32}
                            portworxVolume:
                              type: object
                              properties:
                                volumeID: {type: string}
                                fsType: {type: string}
                                readOnly: {type: boolean}
                            scaleIO:
                              type: object
                              properties:
                                gateway: {type: string}
                                system: {type: string}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                sslEnabled: {type: boolean}
                                protectionDomain: {type: string}
                                storagePool: {type: string}
                                storageMode: {type: string, default: ThinProvisioned}
                                volumeName: {type: string}
                                fsType: {type: string, default: xfs}
                                readOnly: {type: boolean}
                            storageos:
                              type: object
                              properties:
                                volumeName: {type: string}
                                volumeNamespace: {type: string}
                                fsType: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                            csi:
                              type: object
                              properties:
                                driver: {type: string}
                                readOnly: {type: boolean}
                                fsType: {type: string}
                                volumeAttributes:
                                  type: object
                                  additionalProperties: {type: string}
                                nodePublishSecretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                            ephemeral:
                              type: object
                              properties:
                                volumeClaimTemplate:
                                  type: object
                                  properties:
                                    metadata: {type: object}
                                    spec:
                                      type: object
                                      properties:
                                        accessModes:
                                          type: array
                                          items: {type: string}
                                        selector:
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
                                        resources:
                                          type: object
                                          properties:
                                            limits:
                                              type: object
                                              additionalProperties:
                                                anyOf:
                                                - {type: integer}
                                                - {type: string}
                                                x-kubernetes-int-or-string: true
                                                pattern: ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+\.?[0-9]*|\.[0-9]+))?$
                                            requests:
                                              type: object
                                              additionalProperties:
                                                anyOf:
                                                - {type: integer}
                                                - {type: string}
                                                x-kubernetes-int-or-string: true
                                                pattern: ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+\.?[0-9]*|\.[0-9]+))?$
                                        volumeName: {type: string}
                                        storageClassName: {type: string}
                                        volumeMode: {type: string}
                                        dataSource:
                                          type: object
                                          properties:
                                            apiGroup: {type: string}
                                            kind: {type: string}
                                            name: {type: string}
                                        dataSourceRef:
                                          type: object
                                          properties:
                                            apiGroup: {type: string}
                                            kind: {type: string}
                                            name: {type: string}
                                            namespace: {type: string}
                                        volumeAttributesClassName: {type: string}
                            image:
                              type: object
                              properties:
                                reference: {type: string}
                                pullPolicy: {type: string}
                      initContainers:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                            image: {type: string}
                            command:
                              type: array
                              items: {type: string}
                            args:
                              type: array
                              items: {type: string}
                            workingDir: {type: string}
                            ports:
                              type: array
                              items:
                                type: object
                                properties:
                                  name: {type: string}
                                  hostPort: {type: integer, format: int32}
                                  containerPort: {type: integer, format: int32}
                                  protocol: {type: string, default: TCP}
                                  hostIP: {type: string}
                            envFrom:
                              type: array
                              items:
                                type: object
                                properties:
                                  prefix: {type: string}
                                  configMapRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                                  secretRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                            env:
                              type: array
                              items:
                                type: object
                                properties:
                                  name: {type: string}
                                  value: {type: string}
                                  valueFrom:
                                    type: object
                                    properties:
                                      fieldRef:
                                        type: object
                                        properties:
                                          apiVersion: {type: string}
                                          fieldPath: {type: string}
                                      resourceFieldRef:
                                        type: object
                                        properties:
                                          containerName: {type: string}
                                          resource: {type: string}
                                          divisor:
                                            anyOf:
                                            - {type: integer}
                                            - {type: string}
                                            x-kubernetes-int-or-string: true
                                            pattern: ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+\.?[0-9]*|\.[0-9]+))?$
                                      configMapKeyRef:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          key: {type: string}
                                          optional: {type: boolean}
                                      secretKeyRef:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          key: {type: string}
                                          optional: {type: boolean}
                                      fileKeyRef:
                                        type: object
                                        properties:
                                          volumeName: {type: string}
                                          path: {type: string}
                                          key: {type: string}
                                          optional: {type: boolean, default: false}
                            resources:
                              type: object
                              properties:
                                limits:
                                  type: object
                                  additionalProperties:
                                    anyOf:
                                    - {type: integer}
                                    - {type: string}
                                    x-kubernetes-int-or-string: true
                                    pattern: ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+\.?[0-9]*|\.[0-9]+))?$
                                requests:
                                  type: object
                                  additionalProperties:
                                    anyOf:
                                    - {type: integer}
                                    - {type: string}
                                    x-kubernetes-int-or-string: true
                                    pattern: ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+\.?[0-9]*|\.[0-9]+))?$
                                claims:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      request: {type: string}
                            resizePolicy:
                              type: array
                              items:
                                type: object
                                properties:
                                  resourceName: {type: string}
                                  restartPolicy: {type: string}
                            restartPolicy: {type: string}
                            restartPolicyRules:
                              type: array
                              items:
                                type: object
                                properties:
                                  action: {type: string}
                                  exitCodes:
                                    type: object
                                    properties:
                                      operator: {type: string}
                                      values:
                                        type: array
                                        items: {type: integer, format: int32}
                            volumeMounts:
                              type: array
                              items:
                                type: object
                                properties:
                                  name: {type: string}
                                  readOnly: {type: boolean}
                                  recursiveReadOnly: {type: string}
                                  mountPath: {type: string}
                                  subPath: {type: string}
                                  mountPropagation: {type: string}
                                  subPathExpr: {type: string}
                            volumeDevices:
                              type: array
                              items:
                                type: object
                                properties:
                                  name: {type: string}
                                  devicePath: {type: string}
                            livenessProbe:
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
                                  properties:
                                    path: {type: string}
                                    port:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      x-kubernetes-int-or-string: true
                                    host: {type: string}
                                    scheme: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                tcpSocket:
                                  type: object
                                  properties:
                                    port:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      x-kubernetes-int-or-string: true
                                    host: {type: string}
                                grpc:
                                  type: object
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string, default: ''}
                                initialDelaySeconds: {type: integer, format: int32}
                                timeoutSeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                failureThreshold: {type: integer, format: int32}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                            readinessProbe:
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
                                  properties:
                                    path: {type: string}
                                    port:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      x-kubernetes-int-or-string: true
                                    host: {type: string}
                                    scheme: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                tcpSocket:
                                  type: object
                                  properties:
                                    port:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      x-kubernetes-int-or-string: true
                                    host: {type: string}
                                grpc:
                                  type: object
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string, default: ''}
                                initialDelaySeconds: {type: integer, format: int32}
                                timeoutSeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                failureThreshold: {type: integer, format: int32}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                            startupProbe:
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
                                  properties:
                                    path: {type: string}
                                    port:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      x-kubernetes-int-or-string: true
                                    host: {type: string}
                                    scheme: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                tcpSocket:
                                  type: object
                                  properties:
                                    port:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      x-kubernetes-int-or-string: true
                                    host: {type: string}
                                grpc:
                                  type: object
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string, default: ''}
                                initialDelaySeconds: {type: integer, format: int32}
                                timeoutSeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                failureThreshold: {type: integer, format: int32}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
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
                                      properties:
                                        path: {type: string}
                                        port:
                                          anyOf:
                                          - {type: integer}
                                          - {type: string}
                                          x-kubernetes-int-or-string: true
                                        host: {type: string}
                                        scheme: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                    tcpSocket:
                                      type: object
                                      properties:
                                        port:
                                          anyOf:
                                          - {type: integer}
                                          - {type: string}
                                          x-kubernetes-int-or-string: true
                                        host: {type: string}
                                    sleep:
                                      type: object
                                      properties:
                                        seconds: {type: integer, format: int64}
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
                                      properties:
                                        path: {type: string}
                                        port:
                                          anyOf:
                                          - {type: integer}
                                          - {type: string}
                                          x-kubernetes-int-or-string: true
                                        host: {type: string}
                                        scheme: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                    tcpSocket:
                                      type: object
                                      properties:
                                        port:
                                          anyOf:
                                          - {type: integer}
                                          - {type: string}
                                          x-kubernetes-int-or-string: true
                                        host: {type: string}
                                    sleep:
                                      type: object
                                      properties:
                                        seconds: {type: integer, format: int64}
                                stopSignal: {type: string}
                            terminationMessagePath: {type: string}
                            terminationMessagePolicy: {type: string}
                            imagePullPolicy: {type: string}
                            securityContext:
                              type: object
                              properties:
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
                                seLinuxOptions:
                                  type: object
                                  properties:
                                    user: {type: string}
                                    role: {type: string}
                                    type: {type: string}
                                    level: {type: string}
                                windowsOptions:
                                  type: object
                                  properties:
                                    gmsaCredentialSpecName: {type: string}
                                    gmsaCredentialSpec: {type: string}
                                    runAsUserName: {type: string}
                                    hostProcess: {type: boolean}
                                runAsUser: {type: integer, format: int64}
                                runAsGroup: {type: integer, format: int64}
                                runAsNonRoot: {type: boolean}
                                readOnlyRootFilesystem: {type: boolean}
                                allowPrivilegeEscalation: {type: boolean}
                                procMount: {type: string}
                                seccompProfile:
                                  type: object
                                  properties:
                                    type: {type: string}
                                    localhostProfile: {type: string}
                                appArmorProfile:
                                  type: object
                                  properties:
                                    type: {type: string}
                                    localhostProfile: {type: string}
                            stdin: {type: boolean}
                            stdinOnce: {type: boolean}
                            tty: {type: boolean}
                      containers:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                            image: {type: string}
                            command:
                              type: array
                              items: {type: string}
                            args:
                              type: array
                              items: {type: string}
                            workingDir: {type: string}
                            ports:
                              type: array
                              items:
                                type: object
                                properties:
                                  name: {type: string}
                                  hostPort: {type: integer, format: int32}
                                  containerPort: {type: integer, format: int32}
                                  protocol: {type: string, default: TCP}
                                  hostIP: {type: string}
                            envFrom:
                              type: array
                              items:
                                type: object
                                properties:
                                  prefix: {type: string}
                                  configMapRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                                  secretRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                            env:
                              type: array
                              items:
                                type: object
                                properties:
                                  name: {type: string}
                                  value: {type: string}
                                  valueFrom:
                                    type: object
                                    properties:
                                      fieldRef:
                                        type: object
                                        properties:
                                          apiVersion: {type: string}
                                          fieldPath: {type: string}
                                      resourceFieldRef:
                                        type: object
                                        properties:
                                          containerName: {type: string}
                                          resource: {type: string}
                                          divisor:
                                            anyOf:
                                            - {type: integer}
                                            - {type: string}
                                            x-kubernetes-int-or-string: true
                                            pattern: ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+\.?[0-9]*|\.[0-9]+))?$
                                      configMapKeyRef:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          key: {type: string}
                                          optional: {type: boolean}
                                      secretKeyRef:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          key: {type: string}
                                          optional: {type: boolean}
                                      fileKeyRef:
                                        type: object
                                        properties:
                                          volumeName: {type: string}
                                          path: {type: string}
                                          key: {type: string}
                                          optional: {type: boolean, default: false}
                            resources:
                              type: object
                              properties:
                                limits:
                                  type: object
                                  additionalProperties:
                                    anyOf:
                                    - {type: integer}
                                    - {type: string}
                                    x-kubernetes-int-or-string: true
                                    pattern: ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+\.?[0-9]*|\.[0-9]+))?$
                                requests:
                                  type: object
                                  additionalProperties:
                                    anyOf:
                                    - {type: integer}
                                    - {type: string}
                                    x-kubernetes-int-or-string: true
                                    pattern: ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+\.?[0-9]*|\.[0-9]+))?$
                                claims:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      request: {type: string}
                            resizePolicy:
                              type: array
                              items:
                                type: object
                                properties:
                                  resourceName: {type: string}
                                  restartPolicy: {type: string}
                            restartPolicy: {type: string}
                            restartPolicyRules:
                              type: array
                              items:
                                type: object
                                properties:
                                  action: {type: string}
                                  exitCodes:
                                    type: object
                                    properties:
                                      operator: {type: string}
                                      values:
                                        type: array
                                        items: {type: integer, format: int32}
                            volumeMounts:
                              type: array
                              items:
                                type: object
                                properties:
                                  name: {type: string}
                                  readOnly: {type: boolean}
                                  recursiveReadOnly: {type: string}
                                  mountPath: {type: string}
                                  subPath: {type: string}
                                  mountPropagation: {type: string}
                                  subPathExpr: {type: string}
                            volumeDevices:
                              type: array
                              items:
                                type: object
                                properties:
                                  name: {type: string}
                                  devicePath: {type: string}
                            livenessProbe:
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
                                  properties:
                                    path: {type: string}
                                    port:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      x-kubernetes-int-or-string: true
                                    host: {type: string}
                                    scheme: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                tcpSocket:
                                  type: object
                                  properties:
                                    port:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      x-kubernetes-int-or-string: true
                                    host: {type: string}
                                grpc:
                                  type: object
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string, default: ''}
                                initialDelaySeconds: {type: integer, format: int32}
                                timeoutSeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                failureThreshold: {type: integer, format: int32}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                            readinessProbe:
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
                                  properties:
                                    path: {type: string}
                                    port:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      x-kubernetes-int-or-string: true
                                    host: {type: string}
                                    scheme: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                tcpSocket:
                                  type: object
                                  properties:
                                    port:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      x-kubernetes-int-or-string: true
                                    host: {type: string}
                                grpc:
                                  type: object
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string, default: ''}
                                initialDelaySeconds: {type: integer, format: int32}
                                timeoutSeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                failureThreshold: {type: integer, format: int32}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                            startupProbe:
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
                                  properties:
                                    path: {type: string}
                                    port:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      x-kubernetes-int-or-string: true
                                    host: {type: string}
                                    scheme: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                tcpSocket:
                                  type: object
                                  properties:
                                    port:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      x-kubernetes-int-or-string: true
                                    host: {type: string}
                                grpc:
                                  type: object
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string, default: ''}
                                initialDelaySeconds: {type: integer, format: int32}
                                timeoutSeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                failureThreshold: {type: integer, format: int32}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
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
                                      properties:
                                        path: {type: string}
                                        port:
                                          anyOf:
                                          - {type: integer}
                                          - {type: string}
                                          x-kubernetes-int-or-string: true
                                        host: {type: string}
                                        scheme: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                    tcpSocket:
                                      type: object
                                      properties:
                                        port:
                                          anyOf:
                                          - {type: integer}
                                          - {type: string}
                                          x-kubernetes-int-or-string: true
                                        host: {type: string}
                                    sleep:
                                      type: object
                                      properties:
                                        seconds: {type: integer, format: int64}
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
                                      properties:
                                        path: {type: string}
                                        port:
                                          anyOf:
                                          - {type: integer}
                                          - {type: string}
                                          x-kubernetes-int-or-string: true
                                        host: {type: string}
                                        scheme: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                    tcpSocket:
                                      type: object
                                      properties:
                                        port:
                                          anyOf:
                                          - {type: integer}
                                          - {type: string}
                                          x-kubernetes-int-or-string: true
                                        host: {type: string}
                                    sleep:
                                      type: object
                                      properties:
                                        seconds: {type: integer, format: int64}
                                stopSignal: {type: string}
                            terminationMessagePath: {type: string}
                            terminationMessagePolicy: {type: string}
                            imagePullPolicy: {type: string}
                            securityContext:
                              type: object
                              properties:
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
                                seLinuxOptions:
                                  type: object
                                  properties:
                                    user: {type: string}
                                    role: {type: string}
                                    type: {type: string}
                                    level: {type: string}
                                windowsOptions:
                                  type: object
                                  properties:
                                    gmsaCredentialSpecName: {type: string}
                                    gmsaCredentialSpec: {type: string}
                                    runAsUserName: {type: string}
                                    hostProcess: {type: boolean}
                                runAsUser: {type: integer, format: int64}
                                runAsGroup: {type: integer, format: int64}
                                runAsNonRoot: {type: boolean}
                                readOnlyRootFilesystem: {type: boolean}
                                allowPrivilegeEscalation: {type: boolean}
                                procMount: {type: string}
                                seccompProfile:
                                  type: object
                                  properties:
                                    type: {type: string}
                                    localhostProfile: {type: string}
                                appArmorProfile:
                                  type: object
                                  properties:
                                    type: {type: string}
                                    localhostProfile: {type: string}
                            stdin: {type: boolean}
                            stdinOnce: {type: boolean}
                            tty: {type: boolean}
                      ephemeralContainers:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                            image: {type: string}
                            command:
                              type: array
                              items: {type: string}
                            args:
                              type: array
                              items: {type: string}
                            workingDir: {type: string}
                            ports:
                              type: array
                              items:
                                type: object
                                properties:
                                  name: {type: string}
                                  hostPort: {type: integer, format: int32}
                                  containerPort: {type: integer, format: int32}
                                  protocol: {type: string, default: TCP}
                                  hostIP: {type: string}
                            envFrom:
                              type: array
                              items:
                                type: object
                                properties:
                                  prefix: {type: string}
                                  configMapRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                                  secretRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                            env:
                              type: array
                              items:
                                type: object
                                properties:
                                  name: {type: string}
                                  value: {type: string}
                                  valueFrom:
                                    type: object
                                    properties:
                                      fieldRef:
                                        type: object
                                        properties:
                                          apiVersion: {type: string}
                                          fieldPath: {type: string}
                                      resourceFieldRef:
                                        type: object
                                        properties:
                                          containerName: {type: string}
                                          resource: {type: string}
                                          divisor:
                                            anyOf:
                                            - {type: integer}
                                            - {type: string}
                                            x-kubernetes-int-or-string: true
                                            pattern: ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+\.?[0-9]*|\.[0-9]+))?$
                                      configMapKeyRef:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          key: {type: string}
                                          optional: {type: boolean}
                                      secretKeyRef:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          key: {type: string}
                                          optional: {type: boolean}
                                      fileKeyRef:
                                        type: object
                                        properties:
                                          volumeName: {type: string}
                                          path: {type: string}
                                          key: {type: string}
                                          optional: {type: boolean, default: false}
                            resources:
                              type: object
                              properties:
                                limits:
                                  type: object
                                  additionalProperties:
                                    anyOf:
                                    - {type: integer}
                                    - {type: string}
                                    x-kubernetes-int-or-string: true
                                    pattern: ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+\.?[0-9]*|\.[0-9]+))?$
                                requests:
                                  type: object
                                  additionalProperties:
                                    anyOf:
                                    - {type: integer}
                                    - {type: string}
                                    x-kubernetes-int-or-string: true
                                    pattern: ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+\.?[0-9]*|\.[0-9]+))?$
                                claims:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      request: {type: string}
                            resizePolicy:
                              type: array
                              items:
                                type: object
                                properties:
                                  resourceName: {type: string}
                                  restartPolicy: {type: string}
                            restartPolicy: {type: string}
                            restartPolicyRules:
                              type: array
                              items:
                                type: object
                                properties:
                                  action: {type: string}
                                  exitCodes:
                                    type: object
                                    properties:
                                      operator: {type: string}
                                      values:
                                        type: array
                                        items: {type: integer, format: int32}
                            volumeMounts:
                              type: array
                              items:
                                type: object
                                properties:
                                  name: {type: string}
                                  readOnly: {type: boolean}
                                  recursiveReadOnly: {type: string}
                                  mountPath: {type: string}
                                  subPath: {type: string}
                                  mountPropagation: {type: string}
                                  subPathExpr: {type: string}
                            volumeDevices:
                              type: array
                              items:
                                type: object
                                properties:
                                  name: {type: string}
                                  devicePath: {type: string}
                            livenessProbe:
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
                                  properties:
                                    path: {type: string}
                                    port:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      x-kubernetes-int-or-string: true
                                    host: {type: string}
                                    scheme: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                tcpSocket:
                                  type: object
                                  properties:
                                    port:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      x-kubernetes-int-or-string: true
                                    host: {type: string}
                                grpc:
                                  type: object
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string, default: ''}
                                initialDelaySeconds: {type: integer, format: int32}
                                timeoutSeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                failureThreshold: {type: integer, format: int32}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                            readinessProbe:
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
                                  properties:
                                    path: {type: string}
                                    port:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      x-kubernetes-int-or-string: true
                                    host: {type: string}
                                    scheme: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                tcpSocket:
                                  type: object
                                  properties:
                                    port:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      x-kubernetes-int-or-string: true
                                    host: {type: string}
                                grpc:
                                  type: object
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string, default: ''}
                                initialDelaySeconds: {type: integer, format: int32}
                                timeoutSeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                failureThreshold: {type: integer, format: int32}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
                            startupProbe:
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
                                  properties:
                                    path: {type: string}
                                    port:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      x-kubernetes-int-or-string: true
                                    host: {type: string}
                                    scheme: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                tcpSocket:
                                  type: object
                                  properties:
                                    port:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      x-kubernetes-int-or-string: true
                                    host: {type: string}
                                grpc:
                                  type: object
                                  properties:
                                    port: {type: integer, format: int32}
                                    service: {type: string, default: ''}
                                initialDelaySeconds: {type: integer, format: int32}
                                timeoutSeconds: {type: integer, format: int32}
                                periodSeconds: {type: integer, format: int32}
                                successThreshold: {type: integer, format: int32}
                                failureThreshold: {type: integer, format: int32}
                                terminationGracePeriodSeconds: {type: integer, format: int64}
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
                                      properties:
                                        path: {type: string}
                                        port:
                                          anyOf:
                                          - {type: integer}
                                          - {type: string}
                                          x-kubernetes-int-or-string: true
                                        host: {type: string}
                                        scheme: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                    tcpSocket:
                                      type: object
                                      properties:
                                        port:
                                          anyOf:
                                          - {type: integer}
                                          - {type: string}
                                          x-kubernetes-int-or-string: true
                                        host: {type: string}
                                    sleep:
                                      type: object
                                      properties:
                                        seconds: {type: integer, format: int64}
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
                                      properties:
                                        path: {type: string}
                                        port:
                                          anyOf:
                                          - {type: integer}
                                          - {type: string}
                                          x-kubernetes-int-or-string: true
                                        host: {type: string}
                                        scheme: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                    tcpSocket:
                                      type: object
                                      properties:
                                        port:
                                          anyOf:
                                          - {type: integer}
                                          - {type: string}
                                          x-kubernetes-int-or-string: true
                                        host: {type: string}
                                    sleep:
                                      type: object
                                      properties:
                                        seconds: {type: integer, format: int64}
                                stopSignal: {type: string}
                            terminationMessagePath: {type: string}
                            terminationMessagePolicy: {type: string}
                            imagePullPolicy: {type: string}
                            securityContext:
                              type: object
                              properties:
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
                                seLinuxOptions:
                                  type: object
                                  properties:
                                    user: {type: string}
                                    role: {type: string}
                                    type: {type: string}
                                    level: {type: string}
                                windowsOptions:
                                  type: object
                                  properties:
                                    gmsaCredentialSpecName: {type: string}
                                    gmsaCredentialSpec: {type: string}
                                    runAsUserName: {type: string}
                                    hostProcess: {type: boolean}
                                runAsUser: {type: integer, format: int64}
                                runAsGroup: {type: integer, format: int64}
                                runAsNonRoot: {type: boolean}
                                readOnlyRootFilesystem: {type: boolean}
                                allowPrivilegeEscalation: {type: boolean}
                                procMount: {type: string}
                                seccompProfile:
                                  type: object
                                  properties:
                                    type: {type: string}
                                    localhostProfile: {type: string}
                                appArmorProfile:
                                  type: object
                                  properties:
                                    type: {type: string}
                                    localhostProfile: {type: string}
                            stdin: {type: boolean}
                            stdinOnce: {type: boolean}
                            tty: {type: boolean}
                            targetContainerName: {type: string}
                      restartPolicy: {type: string}
                      terminationGracePeriodSeconds: {type: integer, format: int64}
                      activeDeadlineSeconds: {type: integer, format: int64}
                      dnsPolicy: {type: string}
                      nodeSelector:
                        type: object
                        additionalProperties: {type: string}
                        x-kubernetes-map-type: atomic
                      serviceAccountName: {type: string}
                      serviceAccount: {type: string}
                      automountServiceAccountToken: {type: boolean}
                      nodeName: {type: string}
                      hostNetwork: {type: boolean}
                      hostPID: {type: boolean}
                      hostIPC: {type: boolean}
                      shareProcessNamespace: {type: boolean}
                      securityContext:
                        type: object
                        properties:
                          seLinuxOptions:
                            type: object
                            properties:
                              user: {type: string}
                              role: {type: string}
                              type: {type: string}
                              level: {type: string}
                          windowsOptions:
                            type: object
                            properties:
                              gmsaCredentialSpecName: {type: string}
                              gmsaCredentialSpec: {type: string}
                              runAsUserName: {type: string}
                              hostProcess: {type: boolean}
                          runAsUser: {type: integer, format: int64}
                          runAsGroup: {type: integer, format: int64}
                          runAsNonRoot: {type: boolean}
                          supplementalGroups:
                            type: array
                            items: {type: integer, format: int64}
                          supplementalGroupsPolicy: {type: string}
                          fsGroup: {type: integer, format: int64}
                          sysctls:
                            type: array
                            items:
                              type: object
                              properties:
                                name: {type: string}
                                value: {type: string}
                          fsGroupChangePolicy: {type: string}
                          seccompProfile:
                            type: object
                            properties:
                              type: {type: string}
                              localhostProfile: {type: string}
                          appArmorProfile:
                            type: object
                            properties:
                              type: {type: string}
                              localhostProfile: {type: string}
                          seLinuxChangePolicy: {type: string}
                      imagePullSecrets:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                      hostname: {type: string}
                      subdomain: {type: string}
                      affinity:
                        type: object
                        properties:
                          nodeAffinity:
                            type: object
                            properties:
                              requiredDuringSchedulingIgnoredDuringExecution:
                                type: object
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
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                x-kubernetes-map-type: atomic
                              preferredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  properties:
                                    weight: {type: integer, format: int32}
                                    preference:
                                      type: object
                                      properties:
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
                                        matchFields:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                          podAffinity:
                            type: object
                            properties:
                              requiredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  properties:
                                    labelSelector:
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
                                    namespaces:
                                      type: array
                                      items: {type: string}
                                    topologyKey: {type: string}
                                    namespaceSelector:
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
                                    matchLabelKeys:
                                      type: array
                                      items: {type: string}
                                    mismatchLabelKeys:
                                      type: array
                                      items: {type: string}
                              preferredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  properties:
                                    weight: {type: integer, format: int32}
                                    podAffinityTerm:
                                      type: object
                                      properties:
                                        labelSelector:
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
                                        namespaces:
                                          type: array
                                          items: {type: string}
                                        topologyKey: {type: string}
                                        namespaceSelector:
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
                                        matchLabelKeys:
                                          type: array
                                          items: {type: string}
                                        mismatchLabelKeys:
                                          type: array
                                          items: {type: string}
                          podAntiAffinity:
                            type: object
                            properties:
                              requiredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  properties:
                                    labelSelector:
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
                                    namespaces:
                                      type: array
                                      items: {type: string}
                                    topologyKey: {type: string}
                                    namespaceSelector:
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
                                    matchLabelKeys:
                                      type: array
                                      items: {type: string}
                                    mismatchLabelKeys:
                                      type: array
                                      items: {type: string}
                              preferredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  properties:
                                    weight: {type: integer, format: int32}
                                    podAffinityTerm:
                                      type: object
                                      properties:
                                        labelSelector:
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
                                        namespaces:
                                          type: array
                                          items: {type: string}
                                        topologyKey: {type: string}
                                        namespaceSelector:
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
                                        matchLabelKeys:
                                          type: array
                                          items: {type: string}
                                        mismatchLabelKeys:
                                          type: array
                                          items: {type: string}
                      schedulerName: {type: string}
                      tolerations:
                        type: array
                        items:
                          type: object
                          properties:
                            key: {type: string}
                            operator: {type: string}
                            value: {type: string}
                            effect: {type: string}
                            tolerationSeconds: {type: integer, format: int64}
                      hostAliases:
                        type: array
                        items:
                          type: object
                          properties:
                            ip: {type: string}
                            hostnames:
                              type: array
                              items: {type: string}
                      priorityClassName: {type: string}
                      priority: {type: integer, format: int32}
                      dnsConfig:
                        type: object
                        properties:
                          nameservers:
                            type: array
                            items: {type: string}
                          searches:
                            type: array
                            items: {type: string}
                          options:
                            type: array
                            items:
                              type: object
                              properties:
                                name: {type: string}
                                value: {type: string}
                      readinessGates:
                        type: array
                        items:
                          type: object
                          properties:
                            conditionType: {type: string}
                      runtimeClassName: {type: string}
                      enableServiceLinks: {type: boolean}
                      preemptionPolicy: {type: string}
                      overhead:
                        type: object
                        additionalProperties:
                          anyOf:
                          - {type: integer}
                          - {type: string}
                          x-kubernetes-int-or-string: true
                          pattern: ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+\.?[0-9]*|\.[0-9]+))?$
                      topologySpreadConstraints:
                        type: array
                        items:
                          type: object
                          properties:
                            maxSkew: {type: integer, format: int32}
                            topologyKey: {type: string}
                            whenUnsatisfiable: {type: string}
                            labelSelector:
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
                            minDomains: {type: integer, format: int32}
                            nodeAffinityPolicy: {type: string}
                            nodeTaintsPolicy: {type: string}
                            matchLabelKeys:
                              type: array
                              items: {type: string}
                      setHostnameAsFQDN: {type: boolean}
                      os:
                        type: object
                        properties:
                          name: {type: string}
                      hostUsers: {type: boolean}
                      schedulingGates:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                      resourceClaims:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                            resourceClaimName: {type: string}
                            resourceClaimTemplateName: {type: string}
                      resources:
                        type: object
                        properties:
                          limits:
                            type: object
                            additionalProperties:
                              anyOf:
                              - {type: integer}
                              - {type: string}
                              x-kubernetes-int-or-string: true
                              pattern: ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+\.?[0-9]*|\.[0-9]+))?$
                          requests:
                            type: object
                            additionalProperties:
                              anyOf:
                              - {type: integer}
                              - {type: string}
                              x-kubernetes-int-or-string: true
                              pattern: ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+\.?[0-9]*|\.[0-9]+))?$
                          claims:
                            type: array
                            items:
                              type: object
                              properties:
                                name: {type: string}
                                request: {type: string}
                      hostnameOverride: {type: string}
            required: [maxInstances]
            x-kubernetes-validations:
            - {rule: '!has(self.inferencePorts) || size(self.inferencePorts) >= self.maxInstances', message: inferencePorts
                must have at least maxInstances ports}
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
              rollout:
                description: The staging or rollout that is under way, if any.
                type: object
                properties:
                  phase: {description: 'Staging, Staged, RollingOut, Complete or Halted.', type: string}
                  wanted: {description: Launchers of the new template that it calls for., type: integer, format: int64}
                  ready: {description: Those of them that are Ready., type: integer, format: int64}
                  waitingNodes: {type: integer, format: int64}
                  bootingNodes: {type: integer, format: int64}
                  haltedNodes: {type: integer, format: int64}
                  readyNodes: {type: integer, format: int64}
        required: [spec]
