# Two warm launchers on each node that has an NVIDIA GPU label.
---
# FMA's sidecar reports a launcher's models by annotating its own Pod.
apiVersion: v1
kind: ServiceAccount
metadata: {name: basic-launcher}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: basic-launcher}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: basic-launcher}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: basic-launcher}
subjects:
  - {kind: ServiceAccount, name: basic-launcher}
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: LauncherConfig
metadata:
  name: basic
spec:
  maxInstances: 1
  podTemplate:
    spec:
      serviceAccountName: basic-launcher
      containers:
        - name: inference-server
          image: fma-launcher:v0.6.4  # Replace with where you keep FMA's launcher image.
          command: [python3, /app/launcher.py, --host=0.0.0.0, --port=8001]
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits:
              # A sleeper takes up to twice its weights, plus 3 GiB. A 7B model took 31 GiB.
              memory: 36Gi
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: LauncherPopulationPolicy
metadata:
  name: basic
spec:
  enhancedNodeSelector:
    labelSelector:
      matchLabels:
        nvidia.com/gpu.present: "true"
  countForLauncher:
    - {launcherConfigName: basic, launcherCount: 2}
