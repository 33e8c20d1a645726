{{- /* Deleting a LauncherConfig would otherwise kill its bound launchers, and their requesters. */}}
{{- if dig "enabled" true (.Values.boundLauncherPolicy | default dict) }}
{{- $name := print "bound-launchers." (include "populator.policyName" .) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "populator.labels" (list .) | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    matchPolicy: Equivalent
    {{- include "populator.namespaceSelector" . | nindent 4 }}
    objectSelector:
      matchLabels:
        app.kubernetes.io/component: launcher
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods], scope: "*"}
  matchConditions:
    # Where all controllers share one account, only the collector gives a propagation policy.
    - name: by-the-garbage-collector
      expression: >-
        request.userInfo.username == 'system:serviceaccount:kube-system:generic-garbage-collector' ||
        (request.userInfo.username == 'system:kube-controller-manager' &&
        has(request.options.propagationPolicy))
  validations:
    - expression: >-
        oldObject.metadata.?annotations[?'dual-pods.llm-d.ai/requester'].orValue('') == '' ||
        has(oldObject.metadata.deletionTimestamp) ||
        has(namespaceObject.metadata.deletionTimestamp)
      message: this launcher serves a requester, so it stays until FMA releases it
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "populator.labels" (list .) | nindent 4 }}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]
{{- end }}
