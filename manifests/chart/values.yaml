# These replace the chart's name, and the whole name of its objects.
nameOverride: ""
fullnameOverride: ""
# For every object and the Pods. No selector uses them.
commonLabels: {}

global:
  # Replaces the registry of image.repository, or goes in front if that has none.
  imageRegistry: ""
  # Added to imagePullSecrets, as names or as {name: ...}.
  imagePullSecrets: []

image:
  # No image is published. Build one from the Dockerfile, and name it here.
  repository: launcher-populator
  # Empty means the chart's appVersion.
  tag: ""
  # Such as sha256:...; it decides the image, whatever the tag.
  digest: ""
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
    memory: 192Mi
  limits:
    memory: 384Mi

serviceAccount:
  create: true
  # Empty means the Deployment's name.
  name: ""
  annotations: {}
rbac:
  create: true
  # Only KAI gangs need this.
  podGroups: true
  # ResourceSlices and ResourceClaims, which only DRA needs. settings.steer-devices implies it.
  resourceSlices: true
  # Lists a node's Pods, in all namespaces, to see what GPUs and memory other workloads use, and
  # whether deleting an idle launcher would make room. See docs/memory.md.
  nodePods: true

# For the controller's own Pods.
podDisruptionBudget:
  enabled: true
# The controller keeps a budget in each namespace that refuses to evict bound launchers.
boundLauncherBudget:
  enabled: true
# An admission policy that steers each new requester to where its model sleeps. With auto, it is
# installed if the cluster has the MutatingAdmissionPolicy API. `helm template` cannot look.
steeringPolicy:
  enabled: auto

# An admission policy that keeps bound launchers alive when their LauncherConfig is deleted.
boundLauncherPolicy:
  enabled: true

networkPolicy:
  enabled: false
  # Peers that may reach the metrics port. Empty means all.
  metricsFrom: []
  # The controller calls only the API server. Empty leaves egress unrestricted.
  egress:
    - ports:
        - {protocol: TCP, port: 443}
        - {protocol: TCP, port: 6443}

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
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# Each field replaces its default, and null removes it. No UID is set, as OpenShift assigns one.
# Defaults: runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}
podSecurityContext: {}
# Defaults: allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}
securityContext: {}
