# Rendered from manifests/chart by `make generate`. It goes with install.yaml, on Kubernetes 1.36.
---
# Source: launcher-populator/templates/steering-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: "steering.launcher-populator.launcher-populator"
  labels:
    app.kubernetes.io/instance: launcher-populator
    app.kubernetes.io/name: launcher-populator
    app.kubernetes.io/version: 0.4.0
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: "*"}
  matchConditions:
    # Any other name would make a label key that gets the Pod refused.
    - name: names-a-model
      expression: >-
        object.metadata.?annotations[?'dual-pods.llm-d.ai/inference-server-config'].orValue('')
        .matches('^[a-z0-9]([-a-z0-9.]{0,61}[a-z0-9])?$')
    - name: does-not-opt-out
      expression: >-
        object.metadata.?annotations[?'populator.fma.llm-d.ai/steer'].orValue('').lowerAscii() != 'false'
    - name: is-not-steered
      expression: >-
        !object.spec.?affinity.?podAffinity.?preferredDuringSchedulingIgnoredDuringExecution.orValue([])
        .exists(term, term.?podAffinityTerm.?labelSelector.?matchLabels.orValue({})
        .exists(label, label.startsWith('asleep.populator.fma.llm-d.ai/')))
  variables:
    - name: model
      expression: >-
        'populator.fma.llm-d.ai/' + object.metadata.annotations['dual-pods.llm-d.ai/inference-server-config']
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          (object.spec.?affinity.hasValue() ? [] :
          [JSONPatch{op: 'add', path: '/spec/affinity', value: {}}]) +
          (object.spec.?affinity.?podAffinity.hasValue() ? [] :
          [JSONPatch{op: 'add', path: '/spec/affinity/podAffinity', value: {}}]) +
          (object.spec.?affinity.?podAntiAffinity.hasValue() ? [] :
          [JSONPatch{op: 'add', path: '/spec/affinity/podAntiAffinity', value: {}}]) +
          (object.spec.?affinity.?podAffinity.?preferredDuringSchedulingIgnoredDuringExecution.hasValue() ? [] :
          [JSONPatch{op: 'add', path: '/spec/affinity/podAffinity/preferredDuringSchedulingIgnoredDuringExecution', value: []}]) +
          (object.spec.?affinity.?podAntiAffinity.?preferredDuringSchedulingIgnoredDuringExecution.hasValue() ? [] :
          [JSONPatch{op: 'add', path: '/spec/affinity/podAntiAffinity/preferredDuringSchedulingIgnoredDuringExecution', value: []}]) +
          [
          JSONPatch{op: 'add', path: '/spec/affinity/podAffinity/preferredDuringSchedulingIgnoredDuringExecution/-',
          value: {'weight': dyn(100), 'podAffinityTerm': dyn({
          'topologyKey': dyn('kubernetes.io/hostname'), 'labelSelector': dyn({
          'matchLabels': dyn({ 'next.' + variables.model: 'true'}),
          'matchExpressions': dyn([{'key': 'dual-pods.llm-d.ai/dual', 'operator': 'DoesNotExist'}])})})}},
          JSONPatch{op: 'add', path: '/spec/affinity/podAffinity/preferredDuringSchedulingIgnoredDuringExecution/-',
          value: {'weight': dyn(10), 'podAffinityTerm': dyn({
          'topologyKey': dyn('kubernetes.io/hostname'), 'labelSelector': dyn({
          'matchLabels': dyn({ 'asleep.' + variables.model: 'true'}),
          'matchExpressions': dyn([{'key': 'dual-pods.llm-d.ai/dual', 'operator': 'DoesNotExist'}])})})}},
          JSONPatch{op: 'add', path: '/spec/affinity/podAffinity/preferredDuringSchedulingIgnoredDuringExecution/-',
          value: {'weight': dyn(1), 'podAffinityTerm': dyn({
          'topologyKey': dyn('kubernetes.io/hostname'), 'labelSelector': dyn({
          'matchLabels': dyn({ 'populator.fma.llm-d.ai/warm': 'true'}),
          'matchExpressions': dyn([{'key': 'dual-pods.llm-d.ai/dual', 'operator': 'DoesNotExist'}])})})}},
          JSONPatch{op: 'add', path: '/spec/affinity/podAntiAffinity/preferredDuringSchedulingIgnoredDuringExecution/-',
          value: {'weight': dyn(100), 'podAffinityTerm': dyn({
          'topologyKey': dyn('kubernetes.io/hostname'), 'labelSelector': dyn({
          'matchLabels': dyn({ 'failed.' + variables.model: 'true'}),
          'matchExpressions': dyn([{'key': 'dual-pods.llm-d.ai/dual', 'operator': 'DoesNotExist'}])})})}}
          ]
---
# Source: launcher-populator/templates/steering-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: "steering.launcher-populator.launcher-populator"
  labels:
    app.kubernetes.io/instance: launcher-populator
    app.kubernetes.io/name: launcher-populator
    app.kubernetes.io/version: 0.4.0
spec:
  policyName: "steering.launcher-populator.launcher-populator"
