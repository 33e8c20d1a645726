{{/*
`helm upgrade --reuse-values` does not bring a newer chart's defaults. So a template must cope with
any value that 0.1.0 lacks being absent.
*/}}

{{/* In a subchart, .Chart.Name is the alias, which may have capitals and underscores. */}}
{{- define "populator.chartName" -}}
{{- regexReplaceAll "([a-z0-9])([A-Z])" .Chart.Name "${1}-${2}" | replace "_" "-" | lower | trimAll "-" -}}
{{- end -}}

{{- define "populator.appName" -}}
{{- .Values.nameOverride | default (include "populator.chartName" .) -}}
{{- end -}}

{{- define "populator.name" -}}
{{- $app := include "populator.appName" . -}}
{{- if .Values.fullnameOverride -}}
{{- .Values.fullnameOverride -}}
{{- else if contains $app .Release.Name -}}
{{- .Release.Name -}}
{{- else -}}
{{- printf "%s-%s" .Release.Name $app | trunc 56 | trimSuffix "-" -}}
{{- end -}}
{{- end -}}

{{/* For objects outside the release's namespace, where another release may have the same name. */}}
{{- define "populator.globalName" -}}
{{- printf "%s:%s" (include "populator.name" .) .Release.Namespace -}}
{{- end -}}

{{- define "populator.policyName" -}}
{{- printf "%s.%s" (include "populator.name" .) .Release.Namespace -}}
{{- end -}}

{{- define "populator.preloaderClass" -}}
{{- print "preloader." (include "populator.policyName" .) -}}
{{- end -}}

{{/* The API version of the steering policy, or nothing if there is to be no policy. */}}
{{- define "populator.steeringApi" -}}
{{- $enabled := dig "enabled" "auto" (.Values.steeringPolicy | default dict) | toString -}}
{{- $group := "admissionregistration.k8s.io" -}}
{{- if eq $enabled "false" -}}
{{- else if .Capabilities.APIVersions.Has (print $group "/v1/MutatingAdmissionPolicy") -}}
{{ $group }}/v1
{{- else if .Capabilities.APIVersions.Has (print $group "/v1beta1/MutatingAdmissionPolicy") -}}
{{ $group }}/v1beta1
{{- else if eq $enabled "true" -}}
{{ $group }}/{{ semverCompare ">=1.36-0" .Capabilities.KubeVersion.Version | ternary "v1" "v1beta1" }}
{{- end -}}
{{- end -}}

{{/* Limits an admission policy to the served namespaces. */}}
{{/* Policies spell out what the API server would default, or GitOps tools would see a drift. */}}
{{- define "populator.namespaceSelector" -}}
{{- with include "populator.namespaces" . | splitList "," | compact -}}
namespaceSelector:
  matchExpressions:
    - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
{{- else -}}
namespaceSelector: {}
{{- end -}}
{{- end -}}

{{- define "populator.job" -}}
{{- printf "%s/%s" .Release.Namespace (include "populator.name" .) -}}
{{- end -}}

{{/* It follows no name override: while a renamed Deployment starts, the old one may still lead. */}}
{{- define "populator.lease" -}}
{{- index .Values.settings "lease-name" | default (include "populator.chartName" .) -}}
{{- end -}}

{{/* The namespaces that are served by name, separated by commas. */}}
{{- define "populator.namespaces" -}}
{{- if not .Values.allNamespaces -}}
{{- .Values.namespaces | default (list .Release.Namespace) | join "," -}}
{{- end -}}
{{- end -}}

{{- define "populator.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (include "populator.name" .) -}}
{{- end -}}

{{- define "populator.selector" -}}
app.kubernetes.io/name: {{ include "populator.appName" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Takes the root, and extra labels that win over the usual ones. */}}
{{- define "populator.labels" -}}
{{- $root := index . 0 -}}
{{- $labels := include "populator.selector" $root | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- range $more := prepend (rest .) $root.Values.commonLabels -}}
{{- range $key, $value := $more }}{{ $_ := set $labels $key $value }}{{ end -}}
{{- end -}}
{{- toYaml $labels -}}
{{- end -}}

{{/* The metadata of an object in the release's namespace. Takes the root and extra labels. */}}
{{- define "populator.metadata" -}}
{{- $root := index . 0 -}}
metadata:
  name: {{ include "populator.name" $root | quote }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels:
    {{- include "populator.labels" . | nindent 4 }}
{{- end -}}

{{/* A role and its binding to our account. Without a namespace, both are cluster-wide. */}}
{{- define "populator.grant" -}}
{{- $kind := ternary "Role" "ClusterRole" (not (empty .namespace)) }}
{{- range $part := list "" "Binding" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}{{ $part }}
metadata:
  name: {{ quote $.name }}
  {{- with $.namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "populator.labels" (list $.root) | nindent 4 }}
{{- if $part }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $.name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "populator.serviceAccount" $.root | quote }}
    namespace: {{ $.root.Release.Namespace | quote }}
{{- else }}
rules:
  {{- $.rules | trim | nindent 2 }}
{{- end }}
{{- end }}
{{- end -}}
