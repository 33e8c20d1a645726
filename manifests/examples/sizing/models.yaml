# Six models for `launcher-populator simulate`, with the trace beside this file.
# `sleep-memory` is the host memory of one sleeper: up to twice its weights, plus 3 GiB. So 16Gi is
# for a model of about 3B parameters. Without it, `simulate` assumes 31 GiB, as for a 7B model.
apiVersion: fma.llm-d.ai/v1alpha1
kind: LauncherConfig
metadata:
  name: vllm
spec:
  maxInstances: 3
  podTemplate:
    spec:
      containers:
        - name: inference-server
          image: fma-launcher:v0.6.4
          resources:
            requests: {memory: 4Gi}
            limits: {memory: 64Gi}
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: InferenceServerConfig
metadata:
  name: chat
  annotations: {populator.fma.llm-d.ai/sleep-memory: 16Gi}
spec:
  launcherConfigName: vllm
  modelServerConfig: {port: 8005, options: --model chat --enable-sleep-mode --gpu-memory-utilization 0.85}
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: InferenceServerConfig
metadata:
  name: code
  annotations: {populator.fma.llm-d.ai/sleep-memory: 16Gi}
spec:
  launcherConfigName: vllm
  modelServerConfig: {port: 8006, options: --model code --enable-sleep-mode --gpu-memory-utilization 0.85}
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: InferenceServerConfig
metadata:
  name: search
  annotations: {populator.fma.llm-d.ai/sleep-memory: 16Gi}
spec:
  launcherConfigName: vllm
  modelServerConfig: {port: 8007, options: --model search --enable-sleep-mode --gpu-memory-utilization 0.85}
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: InferenceServerConfig
metadata:
  name: summary
  annotations: {populator.fma.llm-d.ai/sleep-memory: 16Gi}
spec:
  launcherConfigName: vllm
  modelServerConfig: {port: 8008, options: --model summary --enable-sleep-mode --gpu-memory-utilization 0.85}
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: InferenceServerConfig
metadata:
  name: vision
  annotations: {populator.fma.llm-d.ai/sleep-memory: 16Gi}
spec:
  launcherConfigName: vllm
  modelServerConfig: {port: 8009, options: --model vision --enable-sleep-mode --gpu-memory-utilization 0.85}
---
apiVersion: fma.llm-d.ai/v1alpha1
kind: InferenceServerConfig
metadata:
  name: speech
  annotations: {populator.fma.llm-d.ai/sleep-memory: 16Gi}
spec:
  launcherConfigName: vllm
  modelServerConfig: {port: 8010, options: --model speech --enable-sleep-mode --gpu-memory-utilization 0.85}
