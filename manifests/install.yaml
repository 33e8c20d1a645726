# Rendered from manifests/chart by `make generate`. It serves all namespaces, and has no CRDs.
apiVersion: v1
kind: Namespace
metadata:
  name: launcher-populator
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Source: launcher-populator/templates/priority-class.yaml
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: "preloader.launcher-populator.launcher-populator"
  labels:
    app.kubernetes.io/instance: launcher-populator
    app.kubernetes.io/name: launcher-populator
    app.kubernetes.io/version: 0.4.0
# Below any requester, and below the -10 at which cluster-autoscaler disregards a Pod.
value: -100
preemptionPolicy: Never
description: Preloaders, which give their GPUs up to any other Pod.
---
# Source: launcher-populator/templates/disruption-budget.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: "launcher-populator"
  namespace: "launcher-populator"
  labels:
    app.kubernetes.io/instance: launcher-populator
    app.kubernetes.io/name: launcher-populator
    app.kubernetes.io/version: 0.4.0
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: "launcher-populator"
      app.kubernetes.io/instance: "launcher-populator"
---
# Source: launcher-populator/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "launcher-populator"
  namespace: "launcher-populator"
  labels:
    app.kubernetes.io/instance: launcher-populator
    app.kubernetes.io/name: launcher-populator
    app.kubernetes.io/version: 0.4.0
---
# Source: launcher-populator/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "launcher-populator:launcher-populator"
  labels:
    app.kubernetes.io/instance: launcher-populator
    app.kubernetes.io/name: launcher-populator
    app.kubernetes.io/version: 0.4.0
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices, resourceclaims]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [""]
    resources: [resourcequotas, limitranges]
    verbs: [list, watch]
  - apiGroups: [metrics.k8s.io]
    resources: [pods]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [create]
  - apiGroups: [fma.llm-d.ai]
    resources: [launcherpopulationpolicies, launcherconfigs, inferenceserverconfigs]
    verbs: [list, watch]
  - apiGroups: [fma.llm-d.ai]
    resources: [launcherpopulationpolicies/status, launcherconfigs/status]
    verbs: [patch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch, create]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    resourceNames: [launcher-populator-bound-launchers]
    verbs: [patch, delete]
  - apiGroups: [scheduling.run.ai]
    resources: [podgroups]
    verbs: [list, watch, create, patch, delete]
---
# Source: launcher-populator/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "launcher-populator:launcher-populator"
  labels:
    app.kubernetes.io/instance: launcher-populator
    app.kubernetes.io/name: launcher-populator
    app.kubernetes.io/version: 0.4.0
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "launcher-populator:launcher-populator"}
subjects:
  - kind: ServiceAccount
    name: "launcher-populator"
    namespace: "launcher-populator"
---
# Source: launcher-populator/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "lease:launcher-populator"
  namespace: "launcher-populator"
  labels:
    app.kubernetes.io/instance: launcher-populator
    app.kubernetes.io/name: launcher-populator
    app.kubernetes.io/version: 0.4.0
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: ["launcher-populator"]
    verbs: [get, list, watch, update]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: ["launcher-populator-history"]
    verbs: [get, update]
---
# Source: launcher-populator/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "lease:launcher-populator"
  namespace: "launcher-populator"
  labels:
    app.kubernetes.io/instance: launcher-populator
    app.kubernetes.io/name: launcher-populator
    app.kubernetes.io/version: 0.4.0
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "lease:launcher-populator"}
subjects:
  - kind: ServiceAccount
    name: "launcher-populator"
    namespace: "launcher-populator"
---
# Source: launcher-populator/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: "launcher-populator"
  namespace: "launcher-populator"
  labels:
    app.kubernetes.io/instance: launcher-populator
    app.kubernetes.io/name: launcher-populator
    app.kubernetes.io/version: 0.4.0
spec:
  clusterIP: None
  # A replica that is not ready is the one whose metrics matter most.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: "launcher-populator"
    app.kubernetes.io/instance: "launcher-populator"
  ports:
    - name: metrics
      port: 8002
      targetPort: metrics
---
# Source: launcher-populator/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "launcher-populator"
  namespace: "launcher-populator"
  labels:
    app.kubernetes.io/instance: launcher-populator
    app.kubernetes.io/name: launcher-populator
    app.kubernetes.io/version: 0.4.0
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: "launcher-populator"
      app.kubernetes.io/instance: "launcher-populator"
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: launcher-populator
        app.kubernetes.io/name: launcher-populator
        app.kubernetes.io/version: 0.4.0
    spec:
      serviceAccountName: "launcher-populator"
      # A Service named "populator-metrics" would otherwise set POPULATOR_METRICS_PORT.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: "launcher-populator"
              app.kubernetes.io/instance: "launcher-populator"
      containers:
        - name: populator
          image: "launcher-populator:0.4.0"
          imagePullPolicy: IfNotPresent
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: POPULATOR_ALL_NAMESPACES
              value: "true"
            - name: POPULATOR_LEASE_NAME
              value: launcher-populator
            - name: POPULATOR_METRICS_PORT
              value: "8002"
            - name: POPULATOR_PRELOADER_IMAGE
              value: launcher-populator:0.4.0
            - name: POPULATOR_PRELOADER_PRIORITY_CLASS
              value: preloader.launcher-populator.launcher-populator
          ports:
            - name: metrics
              containerPort: 8002
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            limits:
              memory: 384Mi
            requests:
              cpu: 100m
              memory: 192Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
---
# Source: launcher-populator/templates/bound-launcher-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "bound-launchers.launcher-populator.launcher-populator"
  labels:
    app.kubernetes.io/instance: launcher-populator
    app.kubernetes.io/name: launcher-populator
    app.kubernetes.io/version: 0.4.0
spec:
  failurePolicy: Ignore
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector:
      matchLabels:
        app.kubernetes.io/component: launcher
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods], scope: "*"}
  matchConditions:
    # Where all controllers share one account, only the collector gives a propagation policy.
    - name: by-the-garbage-collector
      expression: >-
        request.userInfo.username == 'system:serviceaccount:kube-system:generic-garbage-collector' ||
        (request.userInfo.username == 'system:kube-controller-manager' &&
        has(request.options.propagationPolicy))
  validations:
    - expression: >-
        oldObject.metadata.?annotations[?'dual-pods.llm-d.ai/requester'].orValue('') == '' ||
        has(oldObject.metadata.deletionTimestamp) ||
        has(namespaceObject.metadata.deletionTimestamp)
      message: this launcher serves a requester, so it stays until FMA releases it
---
# Source: launcher-populator/templates/bound-launcher-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "bound-launchers.launcher-populator.launcher-populator"
  labels:
    app.kubernetes.io/instance: launcher-populator
    app.kubernetes.io/name: launcher-populator
    app.kubernetes.io/version: 0.4.0
spec:
  policyName: "bound-launchers.launcher-populator.launcher-populator"
  validationActions: [Deny]
