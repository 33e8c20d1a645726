# From nothing to a hot start, where NVIDIA's DRA driver hands out the GPUs: launchers, two
# preloaded models, and a Deployment for each. Replace the two images with where you keep FMA's.
# Install the chart with settings.steer-devices=true. Then steer each claim to its sleeper's GPU:
#
#   launcher-populator steer -f quickstart-dra.yaml --dra -n models | kubectl apply -n models -f -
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
  annotations:
    # Keeps every model of this config asleep and ready, in up to half of a node's memory.
    populator.fma.llm-d.ai/preload: auto
spec:
  maxInstances: 1  # Each sleeper has a launcher of its own, so all models can share one port.
  podTemplate:
    spec:
      serviceAccountName: launcher
      # Launchers claim no GPU, and see them all through NVIDIA's container runtime. The DRA driver
      # does not install that runtime or its class; the GPU Operator does.
      runtimeClassName: nvidia
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: inference-server
          image: fma-launcher:v0.6.4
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
  name: vllm
spec:
  enhancedNodeSelector:
    labelSelector: {}
    allocatableResources:
      accelerator.fma.llm-d.ai/gpu: {min: 1}  # This counts the GPUs in ResourceSlices too.
  countForLauncher:
    - {launcherConfigName: vllm, launcherCount: 1}  # Preloading adds the launchers that it needs.
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-gpu
spec:
  spec:
    devices:
      requests:
        - {name: gpu, exactly: {deviceClassName: gpu.nvidia.com, count: 1}}
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: InferenceServerConfig
metadata:
  name: chat
spec:
  launcherConfigName: vllm
  modelServerConfig:
    port: 8005
    # Each sleeper keeps 1.9 GiB of its GPU. On an 80 GB GPU, 0.85 leaves room for five of them
    # beside the model that serves, and vLLM's default of 0.92 for two.
    options: --model Qwen/Qwen2.5-7B-Instruct --enable-sleep-mode --gpu-memory-utilization 0.85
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
            claims: [{name: gpu}]
      resourceClaims: [{name: gpu, resourceClaimTemplateName: one-gpu}]
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: InferenceServerConfig
metadata:
  name: code
spec:
  launcherConfigName: vllm
  modelServerConfig:
    port: 8005
    options: --model Qwen/Qwen2.5-Coder-7B-Instruct --enable-sleep-mode --gpu-memory-utilization 0.85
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
            claims: [{name: gpu}]
      resourceClaims: [{name: gpu, resourceClaimTemplateName: one-gpu}]
