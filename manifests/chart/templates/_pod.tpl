{{/* global.imageRegistry replaces the repository's registry, or is put in front if it has none. */}}
{{- define "populator.image" -}}
{{- $image := .Values.image -}}
{{- $repository := $image.repository -}}
{{- with (.Values.global).imageRegistry -}}
{{- $path := regexReplaceAll "^(localhost|[^/]*[.:][^/]*)/" $repository "" -}}
{{- $repository = printf "%s/%s" (trimSuffix "/" .) $path -}}
{{- end -}}
{{- if $image.digest -}}
{{- $repository }}{{ with $image.tag }}:{{ . }}{{ end }}@{{ $image.digest -}}
{{- else -}}
{{- $repository }}:{{ $image.tag | default .Chart.AppVersion -}}
{{- end -}}
{{- end -}}

{{/* Parent charts give their global secrets either as names or as objects. */}}
{{- define "populator.imagePullSecrets" -}}
{{- $secrets := list -}}
{{- range concat ((.Values.global).imagePullSecrets | default list) (.Values.imagePullSecrets | default list) -}}
{{- $secrets = append $secrets (kindIs "string" . | ternary (dict "name" .) .) -}}
{{- end -}}
{{- with $secrets }}{{ dict "imagePullSecrets" (uniq .) | toYaml }}{{ end -}}
{{- end -}}

{{/* Takes defaults and the user's fields. Each field replaces its default, and null removes it. */}}
{{- define "populator.overlay" -}}
{{- $fields := index . 0 -}}
{{- range $key, $value := index . 1 -}}
{{- if kindIs "invalid" $value }}{{ $_ := unset $fields $key }}{{ else }}{{ $_ := set $fields $key $value }}{{ end -}}
{{- end -}}
{{- toYaml $fields -}}
{{- end -}}

{{/* No UID or group is set, since OpenShift assigns them. */}}
{{- define "populator.podSecurityContext" -}}
{{- $defaults := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") -}}
{{- include "populator.overlay" (list $defaults .Values.podSecurityContext) -}}
{{- end -}}

{{- define "populator.securityContext" -}}
{{- $defaults := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) -}}
{{- include "populator.overlay" (list $defaults .Values.securityContext) -}}
{{- end -}}

{{- define "populator.env" -}}
{{- $settings := merge (dict "metrics-port" .Values.metricsPort "lease-name" (include "populator.lease" .)) .Values.settings -}}
{{- $preloader := dict "preloader-image" (include "populator.image" .) "preloader-priority-class" (include "populator.preloaderClass" .) -}}
{{- $secrets := list -}}
{{- range (include "populator.imagePullSecrets" . | fromYaml).imagePullSecrets }}{{ $secrets = append $secrets .name }}{{ end -}}
{{- with $secrets }}{{ $_ := set $preloader "preloader-pull-secrets" (join "," .) }}{{ end -}}
{{- range $flag, $value := $preloader }}{{ if not (hasKey $settings $flag) }}{{ $_ := set $settings $flag $value }}{{ end }}{{ end -}}
{{- if .Values.allNamespaces }}{{ $_ := set $settings "all-namespaces" true }}{{ end -}}
{{- if not (dig "enabled" true (.Values.boundLauncherBudget | default dict)) }}{{ $_ := set $settings "bound-launcher-budget" false }}{{ end -}}
{{- with .Values.namespaces }}{{ $_ := set $settings "namespace" (join "," .) }}{{ end -}}
{{- $env := list (dict "name" "POD_NAMESPACE" "valueFrom" (dict "fieldRef" (dict "fieldPath" "metadata.namespace"))) -}}
{{- range $flag, $value := $settings -}}
{{- $name := print "POPULATOR_" ($flag | replace "-" "_" | upper) -}}
{{- $env = append $env (dict "name" $name "value" (kindIs "string" $value | ternary $value (toJson $value))) -}}
{{- end -}}
{{- range $extra := .Values.extraEnv -}}
{{- range $env -}}
{{- if eq .name $extra.name }}{{ fail (printf "extraEnv sets %s, which is set already" .name) }}{{ end -}}
{{- end -}}
{{- $env = append $env $extra -}}
{{- end -}}
{{- toYaml $env -}}
{{- end -}}
