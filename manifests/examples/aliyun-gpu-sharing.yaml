# GPUs shared by memory. Each node keeps one more launcher than its requesters need.
---
# FMA's sidecar reports a launcher's models by annotating its own Pod.
apiVersion: v1
kind: ServiceAccount
metadata: {name: shared-launcher}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: shared-launcher}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: shared-launcher}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shared-launcher}
subjects:
  - {kind: ServiceAccount, name: shared-launcher}
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: LauncherConfig
metadata:
  name: shared
spec:
  maxInstances: 2
  podTemplate:
    spec:
      serviceAccountName: shared-launcher
      containers:
        - name: inference-server
          image: fma-launcher:v0.6.4  # Replace with where you keep FMA's launcher image.
          command: [python3, /app/launcher.py, --host=0.0.0.0, --port=8001]
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits:
              memory: 16Gi
              # Left off the launcher, so that all of the GPU's memory stays free for requesters.
              aliyun.com/gpu-mem: 4
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: LauncherPopulationPolicy
metadata:
  name: shared
  annotations:
    populator.fma.llm-d.ai/spare: "1"
spec:
  enhancedNodeSelector:
    labelSelector: {}
    allocatableResources:
      aliyun.com/gpu-mem: {min: 1}
  countForLauncher:
    - {launcherConfigName: shared, launcherCount: 1}
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: InferenceServerConfig
metadata:
  name: shared-chat
spec:
  launcherConfigName: shared
  modelServerConfig: {port: 8005, options: --model Qwen/Qwen2.5-0.5B-Instruct --enable-sleep-mode}
---
apiVersion: v1
kind: Pod
metadata:
  name: shared-chat
  annotations:
    dual-pods.llm-d.ai/inference-server-config: shared-chat
spec:
  containers:
    - name: inference-server
      image: fma-requester:v0.6.4  # Replace with where you keep FMA's requester image.
      resources:
        limits:
          aliyun.com/gpu-mem: 4
