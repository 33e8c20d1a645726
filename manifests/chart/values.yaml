image:
  # No image is published. Build one from the Dockerfile, and name it here.
  repository: launcher-populator
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 2

# The namespaces to serve, which must exist. Empty means the release's own.
namespaces: []
allNamespaces: false

# Any other setting, by its flag's name. Each becomes a POPULATOR_* variable. For example:
#   node-grace: 3m
#   qps: 50
settings: {}

# Enough for 5,000 nodes and 40,000 launchers; see docs/performance.md.
# There is no CPU limit: throttling would only delay repairs and Lease renewals.
resources:
  requests:
    cpu: 100m
    memory: 256Mi
  limits:
    memory: 384Mi

serviceAccount:
  create: true
  # Empty means the Deployment's name.
  name: ""
rbac:
  create: true
  # Only KAI gangs need this.
  podGroups: true

podDisruptionBudget:
  enabled: true

metricsPort: 8002
# These two need the Prometheus Operator's CRDs. Give the labels that your Prometheus selects by.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
alerts:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
