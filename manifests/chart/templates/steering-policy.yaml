{{- /* Adds the terms of controller/model/affinity.py to each new requester. */}}
{{- with include "populator.steeringApi" . }}
{{- $name := print "steering." (include "populator.policyName" $) }}
apiVersion: {{ . }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "populator.labels" (list $) | nindent 4 }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    matchPolicy: Equivalent
    {{- include "populator.namespaceSelector" $ | nindent 4 }}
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
          {{- $list := "preferredDuringSchedulingIgnoredDuringExecution" }}
          {{- range $path := list "affinity" "affinity.podAffinity" "affinity.podAntiAffinity" }}
          (object.spec.?{{ replace "." ".?" $path }}.hasValue() ? [] :
          [JSONPatch{op: 'add', path: '/spec/{{ replace "." "/" $path }}', value: {}}]) +
          {{- end }}
          {{- range $field := list "podAffinity" "podAntiAffinity" }}
          (object.spec.?affinity.?{{ $field }}.?{{ $list }}.hasValue() ? [] :
          [JSONPatch{op: 'add', path: '/spec/affinity/{{ $field }}/{{ $list }}', value: []}]) +
          {{- end }}
          [
          {{- range $index, $term := list (list "podAffinity" 100 "'next.' + variables.model") (list "podAffinity" 10 "'asleep.' + variables.model") (list "podAffinity" 1 "'populator.fma.llm-d.ai/warm'") (list "podAntiAffinity" 100 "'failed.' + variables.model") }}
          {{- if $index }},{{ end }}
          JSONPatch{op: 'add', path: '/spec/affinity/{{ index $term 0 }}/{{ $list }}/-',
          value: {'weight': dyn({{ index $term 1 }}), 'podAffinityTerm': dyn({
          'topologyKey': dyn('kubernetes.io/hostname'), 'labelSelector': dyn({
          'matchLabels': dyn({ {{ index $term 2 }}: 'true'}),
          'matchExpressions': dyn([{'key': 'dual-pods.llm-d.ai/dual', 'operator': 'DoesNotExist'}])})})}}
          {{- end }}
          ]
---
apiVersion: {{ . }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "populator.labels" (list $) | nindent 4 }}
spec:
  policyName: {{ quote $name }}
{{- end }}
