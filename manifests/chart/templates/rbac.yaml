{{- define "populator.nodeRules" }}
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list, watch]
{{- end }}

{{- define "populator.poolRules" }}
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
- apiGroups: [fma.llm-d.ai]
  resources: [launcherpopulationpolicies, launcherconfigs, inferenceserverconfigs]
  verbs: [list, watch]
- apiGroups: [fma.llm-d.ai]
  resources: [launcherpopulationpolicies/status, launcherconfigs/status]
  verbs: [patch]
{{- if .Values.rbac.podGroups }}
- apiGroups: [scheduling.run.ai]
  resources: [podgroups]
  verbs: [list, watch, create, patch, delete]
{{- end }}
{{- end }}

{{- define "populator.leaseRules" }}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "populator.lease" . | quote }}]
  verbs: [get, list, watch, update]
{{- end }}

{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "populator.serviceAccount" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "populator.labels" . | nindent 4 }}
{{- end }}

{{- if .Values.rbac.create }}
{{- $name := include "populator.globalName" . }}
{{- $pool := include "populator.poolRules" . }}
{{- $cluster := print (include "populator.nodeRules" .) (ternary $pool "" .Values.allNamespaces) }}
{{- include "populator.grant" (dict "root" . "name" $name "rules" $cluster) }}
{{- if not .Values.allNamespaces }}
{{- range .Values.namespaces | default (list .Release.Namespace) }}
{{- include "populator.grant" (dict "root" $ "name" $name "namespace" . "rules" $pool) }}
{{- end }}
{{- end }}
{{- $lease := include "populator.leaseRules" . }}
{{- /* Named after the Lease, so that Helm refuses a second release that would share it. */}}
{{- include "populator.grant" (dict "root" . "name" (print "lease:" (include "populator.lease" .)) "namespace" .Release.Namespace "rules" $lease) }}
{{- end }}
