# From nothing to a hot start: launchers, two preloaded models, and a Deployment for each.
# Replace the two images with where you keep FMA's.
---
# FMA's sidecar reports a launcher's models by annotating its own Pod.
apiVersion: v1
kind: ServiceAccount
metadata: {name: launcher}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: launcher}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: launcher}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: launcher}
subjects:
  - {kind: ServiceAccount, name: launcher}
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: LauncherConfig
metadata:
  name: vllm
spec:
  maxInstances: 2
  podTemplate:
    spec:
      serviceAccountName: launcher
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: inference-server
          image: fma-launcher:v0.6.4
          command: [python3, /app/launcher.py, --host=0.0.0.0, --port=8001]
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits:
              memory: 48Gi  # Sleepers keep their weights here.
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: LauncherPopulationPolicy
metadata:
  name: vllm
  annotations:
    populator.fma.llm-d.ai/count-per: nvidia.com/gpu
spec:
  enhancedNodeSelector:
    labelSelector: {}
  countForLauncher:
    - {launcherConfigName: vllm, launcherCount: 1}
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: InferenceServerConfig
metadata:
  name: chat
  annotations:
    populator.fma.llm-d.ai/preload: "1"
    populator.fma.llm-d.ai/sleep-memory: 16Gi
spec:
  launcherConfigName: vllm
  modelServerConfig:
    port: 8005
    options: --model Qwen/Qwen2.5-7B-Instruct --enable-sleep-mode
    env_vars:
      VLLM_SERVER_DEV_MODE: "1"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 0
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels: {app: chat}
      annotations:
        dual-pods.llm-d.ai/inference-server-config: chat
    spec:
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: inference-server
          image: fma-requester:v0.6.4
          readinessProbe:
            httpGet: {path: /ready, port: 8080}
            periodSeconds: 1
          resources:
            limits:
              nvidia.com/gpu: "1"
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: InferenceServerConfig
metadata:
  name: code
  annotations:
    populator.fma.llm-d.ai/preload: "1"
    populator.fma.llm-d.ai/sleep-memory: 16Gi
spec:
  launcherConfigName: vllm
  modelServerConfig:
    port: 8006  # Models on one port would evict each other.
    options: --model Qwen/Qwen2.5-Coder-7B-Instruct --enable-sleep-mode
    env_vars:
      VLLM_SERVER_DEV_MODE: "1"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: code
spec:
  replicas: 0
  selector:
    matchLabels: {app: code}
  template:
    metadata:
      labels: {app: code}
      annotations:
        dual-pods.llm-d.ai/inference-server-config: code
    spec:
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: inference-server
          image: fma-requester:v0.6.4
          readinessProbe:
            httpGet: {path: /ready, port: 8080}
            periodSeconds: 1
          resources:
            limits:
              nvidia.com/gpu: "1"
