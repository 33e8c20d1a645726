{{- define "populator.nodeRules" }}
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list, watch]
{{- if dig "nodePods" true .Values.rbac }}
- apiGroups: [""]
  resources: [pods]
  verbs: [list]
{{- end }}
{{- $steers := eq (toString (index .Values.settings "steer-devices")) "true" }}
{{- if or $steers (dig "resourceSlices" true .Values.rbac) }}
- apiGroups: [resource.k8s.io]
  resources: [resourceslices, resourceclaims]
  verbs: [list, watch]
{{- end }}
{{- if $steers }}
- apiGroups: [resource.k8s.io]
  resources: [deviceclasses]
  verbs: [list, watch, patch]
{{- end }}
{{- end }}

{{- define "populator.poolRules" }}
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
- apiGroups: [""]
  resources: [resourcequotas, limitranges]
  verbs: [list, watch]
- apiGroups: [metrics.k8s.io]
  resources: [pods]
  verbs: [get]
{{- if or (eq (toString (index .Values.settings "steer-devices")) "true") (dig "resourceSlices" true .Values.rbac) }}
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [create]
{{- end }}
- apiGroups: [fma.llm-d.ai]
  resources: [launcherpopulationpolicies, launcherconfigs, inferenceserverconfigs]
  verbs: [list, watch]
- apiGroups: [fma.llm-d.ai]
  resources: [launcherpopulationpolicies/status, launcherconfigs/status]
  verbs: [patch]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [list, watch, create]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  resourceNames: [launcher-populator-bound-launchers]
  verbs: [patch, delete]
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
- apiGroups: [""]
  resources: [configmaps]
  verbs: [create]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ print (include "populator.lease" . | trunc 245 | trimAll "-.") "-history" | quote }}]
  verbs: [get, update]
{{- end }}

{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "populator.serviceAccount" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "populator.labels" (list .) | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- if .Values.rbac.create }}
{{- $name := include "populator.globalName" . }}
{{- $pool := include "populator.poolRules" . }}
{{- $cluster := print (include "populator.nodeRules" .) (ternary $pool "" .Values.allNamespaces) }}
{{- include "populator.grant" (dict "root" . "name" $name "rules" $cluster) }}
{{- range include "populator.namespaces" . | splitList "," | compact }}
{{- include "populator.grant" (dict "root" $ "name" $name "namespace" . "rules" $pool) }}
{{- end }}

{{- $lease := include "populator.lease" . }}
{{- $role := print "lease:" $lease }}
{{- /* Of two releases with one Lease, only one works. `helm template` cannot look, and finds none. */}}
{{- range (lookup "rbac.authorization.k8s.io/v1" "Role" .Release.Namespace "").items }}
{{- $owner := dig "annotations" "meta.helm.sh/release-name" $.Release.Name .metadata }}
{{- if and (hasPrefix (print $role ":") (print .metadata.name ":")) (ne $owner $.Release.Name) }}
{{- fail (printf "release %s already uses the Lease %s; set settings.lease-name" $owner $lease) }}
{{- end }}
{{- end }}
{{- $deployment := include "populator.name" . }}
{{- if ne $deployment $lease }}{{ $role = print $role ":" $deployment }}{{ end }}
{{- include "populator.grant" (dict "root" . "name" $role "namespace" .Release.Namespace "rules" (include "populator.leaseRules" .)) }}
{{- end }}
