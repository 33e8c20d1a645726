{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "populator.metadata" (list . .Values.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "populator.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      # Where we give a namespace, it is the pool's, and must not be replaced by the Pod's.
      honorLabels: true
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "populator.job" . | quote }}}
{{- end }}
{{- if .Values.alerts.enabled }}
{{- if not .Values.serviceMonitor.enabled }}
{{- fail "alerts.enabled needs serviceMonitor.enabled, which sets the job label that the rules select" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "populator.metadata" (list . .Values.alerts.labels) }}
spec:
  {{- $job := printf "job=%q" (include "populator.job" .) }}
  {{- .Files.Get "files/alerts.yaml" | replace "job=\"launcher-populator\"" $job | trim | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "populator.metadata" (list . .Values.dashboard.labels) }}
data:
  launcher-populator.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
