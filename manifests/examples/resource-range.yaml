# One launcher on nodes with up to four GPUs, and four on large nodes. Ranges are inclusive.
---
# FMA's sidecar reports a launcher's models by annotating its own Pod.
apiVersion: v1
kind: ServiceAccount
metadata: {name: ranged-launcher}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: ranged-launcher}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: ranged-launcher}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ranged-launcher}
subjects:
  - {kind: ServiceAccount, name: ranged-launcher}
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: LauncherConfig
metadata:
  name: ranged
spec:
  maxInstances: 1
  podTemplate:
    spec:
      serviceAccountName: ranged-launcher
      containers:
        - name: inference-server
          image: fma-launcher:v0.6.4  # Replace with where you keep FMA's launcher image.
          command: [python3, /app/launcher.py, --host=0.0.0.0, --port=8001]
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits:
              memory: 36Gi  # Enough for the sleeper of a 7B model.
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: LauncherPopulationPolicy
metadata:
  name: small-nodes
spec:
  enhancedNodeSelector:
    labelSelector: {}
    allocatableResources:
      nvidia.com/gpu: {min: 1, max: 4}
  countForLauncher:
    - {launcherConfigName: ranged, launcherCount: 1}
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: LauncherPopulationPolicy
metadata:
  name: large-nodes
spec:
  enhancedNodeSelector:
    labelSelector: {}
    allocatableResources:
      nvidia.com/gpu: {min: 8}
      memory: {min: 256Gi}
  countForLauncher:
    - {launcherConfigName: ranged, launcherCount: 4}
