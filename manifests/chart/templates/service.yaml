apiVersion: v1
kind: Service
{{ include "populator.metadata" (list . dict) }}
spec:
  clusterIP: None
  # A replica that is not ready is the one whose metrics matter most.
  publishNotReadyAddresses: true
  selector:
    {{- include "populator.selector" . | nindent 4 }}
  ports:
    - name: metrics
      port: {{ .Values.metricsPort }}
      targetPort: metrics
