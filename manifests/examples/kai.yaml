# A gang of two launchers on each NVIDIA node, and two requesters that share one GPU.
# Pods that cannot be preempted need CPU and memory quota at every level of queues.
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata:
  name: serving
spec:
  resources:
    gpu: {quota: 8, limit: -1, overQuotaWeight: 1}
    cpu: {quota: 64000, limit: -1, overQuotaWeight: 1}  # millicores
    memory: {quota: 512000, limit: -1, overQuotaWeight: 1}  # MB
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata:
  name: serving-models
spec:
  parentQueue: serving
  resources:
    gpu: {quota: 8, limit: -1, overQuotaWeight: 1}
    cpu: {quota: 64000, limit: -1, overQuotaWeight: 1}  # millicores
    memory: {quota: 512000, limit: -1, overQuotaWeight: 1}  # MB
---
# KAI does not preempt from 100 up. Preempting a bound launcher would end its requester.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: model-serving
value: 125
---
# FMA's sidecar reports a launcher's models by annotating its own Pod.
apiVersion: v1
kind: ServiceAccount
metadata: {name: kai-launcher}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: kai-launcher}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: kai-launcher}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kai-launcher}
subjects:
  - {kind: ServiceAccount, name: kai-launcher}
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: LauncherConfig
metadata:
  name: kai
  annotations:
    populator.fma.llm-d.ai/gang: "true"
spec:
  maxInstances: 2
  podTemplate:
    metadata:
      labels:
        kai.scheduler/queue: serving-models
    spec:
      serviceAccountName: kai-launcher
      schedulerName: kai-scheduler
      priorityClassName: model-serving
      containers:
        - name: inference-server
          image: fma-launcher:v0.6.4  # Replace with where you keep FMA's launcher image.
          command: [python3, /app/launcher.py, --host=0.0.0.0, --port=8001]
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits:
              memory: 16Gi
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: LauncherPopulationPolicy
metadata:
  name: kai
spec:
  enhancedNodeSelector:
    labelSelector: {}
    allocatableResources:
      nvidia.com/gpu: {min: 1}
  countForLauncher:
    - {launcherConfigName: kai, launcherCount: 2}
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: InferenceServerConfig
metadata:
  name: kai-chat
spec:
  launcherConfigName: kai
  modelServerConfig: {port: 8005, options: --model Qwen/Qwen2.5-0.5B-Instruct --enable-sleep-mode}
---
apiVersion: v1
kind: Pod
metadata:
  name: kai-chat-1
  labels:
    kai.scheduler/queue: serving-models
  annotations:
    dual-pods.llm-d.ai/inference-server-config: kai-chat
    gpu-fraction: "0.5"
spec:
  schedulerName: kai-scheduler
  priorityClassName: model-serving
  containers:
    - name: inference-server
      image: fma-requester:v0.6.4  # Replace with where you keep FMA's requester image.
---
apiVersion: v1
kind: Pod
metadata:
  name: kai-chat-2
  labels:
    kai.scheduler/queue: serving-models
  annotations:
    dual-pods.llm-d.ai/inference-server-config: kai-chat
    gpu-fraction: "0.5"
spec:
  schedulerName: kai-scheduler
  priorityClassName: model-serving
  containers:
    - name: inference-server
      image: fma-requester:v0.6.4  # Replace with where you keep FMA's requester image.
