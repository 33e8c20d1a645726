# One launcher per GPU on nodes with one or two GPUs of any vendor, and two on larger nodes.
# FMA's stock launcher image is NVIDIA-only: bring one that runs on all of your hardware.
---
# FMA's sidecar reports a launcher's models by annotating its own Pod.
apiVersion: v1
kind: ServiceAccount
metadata: {name: mixed-launcher}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: mixed-launcher}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: mixed-launcher}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: mixed-launcher}
subjects:
  - {kind: ServiceAccount, name: mixed-launcher}
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: LauncherConfig
metadata:
  name: mixed
spec:
  maxInstances: 1
  podTemplate:
    spec:
      serviceAccountName: mixed-launcher
      containers:
        - name: inference-server
          image: my-launcher:1  # Replace with your own launcher image.
          command: [python3, /app/launcher.py, --host=0.0.0.0, --port=8001]
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits:
              memory: 36Gi  # Enough for the sleeper of a 7B model.
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: LauncherPopulationPolicy
metadata:
  name: few-gpus
  annotations:
    populator.fma.llm-d.ai/count-per: accelerator.fma.llm-d.ai/gpu
spec:
  enhancedNodeSelector:
    labelSelector: {}
    allocatableResources:
      accelerator.fma.llm-d.ai/gpu: {min: 1, max: 2}
  countForLauncher:
    - {launcherConfigName: mixed, launcherCount: 1}
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: LauncherPopulationPolicy
metadata:
  name: many-gpus
spec:
  enhancedNodeSelector:
    labelSelector: {}
    allocatableResources:
      accelerator.fma.llm-d.ai/gpu: {min: 3}
  countForLauncher:
    - {launcherConfigName: mixed, launcherCount: 2}
