images:
  # Where `make images push` put them, such as registry.example.com/ml.
  registry: localhost
  # The default is the chart's appVersion.
  tag: ""
  # Names of Secrets. Each must be in the release's namespace, and in every namespace that has jobs.
  pullSecrets: []
  # Gives the runtimes the images without CUDA, for a cluster without GPUs.
  cpuOnly: false

operator:
  replicas: 2
  # These replace the defaults, key by key.
  resources: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  # Lets a drain take only one replica at a time.
  disruptionBudget: false
  # More flags, such as --log-format=json.
  args: []

# The namespaces to serve, which must exist. The operator has no rights in any other. Empty for all.
namespaces: []

# Regular expressions for the whole names of the runtimes to install.
runtimes: [".*"]

monitoring:
  # A PodMonitor and alerts for the Prometheus Operator, and a dashboard for Grafana's sidecar.
  enabled: false
  # Such as the label by which your Prometheus selects them.
  labels: {}

networkPolicies:
  # For a release namespace that denies traffic by default.
  operator: false
  # The namespaces of jobs that deny traffic by default.
  jobNamespaces: []
