{{- if not (hasKey .Values.settings "preloader-priority-class") }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "populator.preloaderClass" . | quote }}
  labels:
    {{- include "populator.labels" (list .) | nindent 4 }}
# Below any requester, and below the -10 at which cluster-autoscaler disregards a Pod.
value: -100
preemptionPolicy: Never
description: Preloaders, which give their GPUs up to any other Pod.
{{- end }}
