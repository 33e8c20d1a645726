{{- define "populator.name" -}}
{{- if contains .Chart.Name .Release.Name -}}
{{- .Release.Name -}}
{{- else -}}
{{- printf "%s-%s" .Release.Name .Chart.Name | trunc 56 | trimSuffix "-" -}}
{{- end -}}
{{- end -}}

{{/* For objects outside the release's namespace, where another release may have the same name. */}}
{{- define "populator.globalName" -}}
{{- printf "%s:%s" (include "populator.name" .) .Release.Namespace -}}
{{- end -}}

{{- define "populator.job" -}}
{{- printf "%s/%s" .Release.Namespace (include "populator.name" .) -}}
{{- end -}}

{{- define "populator.lease" -}}
{{- index .Values.settings "lease-name" | default .Chart.Name -}}
{{- end -}}

{{- define "populator.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (include "populator.name" .) -}}
{{- end -}}

{{- define "populator.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "populator.labels" -}}
{{ include "populator.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end -}}

{{/* The metadata of an object in the release's namespace. Takes the root and extra labels. */}}
{{- define "populator.metadata" -}}
{{- $root := index . 0 -}}
metadata:
  name: {{ include "populator.name" $root }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels:
    {{- include "populator.labels" $root | nindent 4 }}
    {{- with index . 1 }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end -}}

{{/* A role and its binding to our account. Without a namespace, both are cluster-wide. */}}
{{- define "populator.grant" -}}
{{- $kind := ternary "Role" "ClusterRole" (not (empty .namespace)) }}
{{- range $part := list "" "Binding" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}{{ $part }}
metadata:
  name: {{ $.name }}
  {{- with $.namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "populator.labels" $.root | nindent 4 }}
{{- if $part }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $.name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "populator.serviceAccount" $.root }}
    namespace: {{ $.root.Release.Namespace | quote }}
{{- else }}
rules:
  {{- $.rules | trim | nindent 2 }}
{{- end }}
{{- end }}
{{- end -}}
