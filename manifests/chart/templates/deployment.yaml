{{- if and .Values.allNamespaces .Values.namespaces }}
{{- fail "namespaces and allNamespaces exclude each other; set one of them" }}
{{- end }}
{{- if contains ":" (base .Values.image.repository) }}
{{- fail "image.repository must have no tag; put that in image.tag" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
{{ include "populator.metadata" (list . dict) }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "populator.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "populator.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "populator.serviceAccount" . }}
      # A Service named "populator-metrics" would otherwise set POPULATOR_METRICS_PORT.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "populator.selector" . | nindent 14 }}
      {{- range $field := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with index $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: populator
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            {{- $settings := merge (dict "metrics-port" .Values.metricsPort) .Values.settings }}
            {{- if .Values.allNamespaces }}{{ $_ := set $settings "all-namespaces" true }}{{ end }}
            {{- with .Values.namespaces }}{{ $_ := set $settings "namespace" (join "," .) }}{{ end }}
            {{- range $flag, $value := $settings }}
            - name: POPULATOR_{{ $flag | replace "-" "_" | upper }}
              value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: {{ .Values.metricsPort }}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
