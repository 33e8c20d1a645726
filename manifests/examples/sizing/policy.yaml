# Today's pool: one launcher for each GPU.
apiVersion: fma.llm-d.ai/v1alpha1
kind: LauncherPopulationPolicy
metadata:
  name: vllm
  annotations: {populator.fma.llm-d.ai/count-per: gpu}
spec:
  enhancedNodeSelector:
    labelSelector: {}
  countForLauncher:
    - {launcherConfigName: vllm, launcherCount: 1}
