# Required: image.repository, and either models.pvc.claimName or models.s3.url.
# docs/deployment.md explains the choices.

image:
  repository: "" # where you pushed the image that the Dockerfile builds
  tag: "" # empty: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: [] # names of Secrets

models:
  pvc: # mounted read-only
    claimName: ""
    subPath: "" # the repository's folder on the volume
  s3: # copied to each pod's own disk, and kept up to date there
    url: "" # s3://BUCKET/PREFIX
    endpoint: "" # for storage other than Amazon's
    secretName: "" # holds AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; empty: workload identity
    diskSize: "" # reserved on the node for the copy, such as 200Gi
    pollSeconds: 5 # between looks for new versions, deltas and pins; 0: copy only at the start

store: # rows in a Valkey or Redis that you run, instead of in each pod
  url: "" # valkey://[USER@]HOST:PORT[,HOST:PORT...], or valkeys:// for TLS; never with a password
  passwordSecret: "" # the name of a Secret
  passwordKey: password # the password's key in it
  tlsSecret: "" # holds ca.crt; empty: the image's own trusted issuers
  clientCertificate: false # present tls.crt and tls.key from that Secret
  onOutage: fail # or default: rows that the store cannot give read as default vectors
  timeoutMs: 500 # for one batch's rows
  waitSeconds: 3600 # a starting pod waits this long for the store and the push; 0: it exits
  push: # a Job that runs `ctrserve push`, at each install and upgrade
    enabled: false
    models: [] # NAME or NAME/<number>; empty: every model's pinned or newest version
    extraArgs: [] # such as --quick
    retries: 6 # each resumes the push
    diskSize: "" # with S3: reserved on the node for the versions to push, such as 200Gi
    resources:
      requests:
        cpu: 2
        memory: 2Gi
    nodeSelector: {}
    tolerations: []
    affinity: {}

access: # names of Secrets; empty: off
  apiKeySecret: "" # holds api-key, which callers must then send
  tlsSecret: "" # holds tls.crt, tls.key and ca.crt, for gRPC

device: cpu # or cuda
gpu: # when device is cuda
  count: 1
  resource: nvidia.com/gpu
  runtimeClassName: ""

# The caches' sizes, per model and per instance: 2GiB, 10% (of the rows) or 0. Empty is automatic.
cache: ""
hostCache: ""
instances: 1 # per model; on GPUs, per GPU
extraArgs: [] # for `ctrserve serve`
extraEnv: []

# Threads follow the CPU limit, or else the request. The memory limit bounds the caches.
resources:
  requests:
    cpu: 4
  limits:
    memory: 8Gi # also the request, unless you set one
sharedMemory: 1Gi # the most that /dev/shm may hold; what it does hold counts as memory

probes:
  startupSeconds: 1800 # to load and warm every model
  stallSeconds: 30 # a longer batch is a hang, and its model is loaded again

# A Service balances connections, not requests, and a gRPC client keeps one connection, so it would
# never reach a new replica. The server therefore asks clients to reconnect after this long.
grpcConnectionSeconds: 60 # 0: never

replicas: 2 # unless autoscaling is enabled
rollingUpdate:
  maxSurge: 1
  maxUnavailable: 0
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target:
          type: Utilization
          averageUtilization: 60
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1
topologySpread: # the chart adds the selector
  - topologyKey: topology.kubernetes.io/zone
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway

networkPolicy: # lists of NetworkPolicy peers; the release's own pods are always let in
  enabled: true
  clients: # HTTP and gRPC: this namespace
    - podSelector: {}
  scrapers: # metrics: every namespace
    - namespaceSelector: {}

monitoring:
  serviceMonitor: false # needs the Prometheus Operator
  alerts: false # so does this
  dashboard: false # a ConfigMap for Grafana's sidecar
  labels: {} # on all three, for your Prometheus to select them by

loadTest: # a Job that finds the highest rate within a p99 target
  enabled: false
  model: ""
  protocol: grpc # or http
  p99Ms: 50
  workers: 1
  mountModels: false # draw ids from a packed model's own tables
  reportClaimName: "" # a volume that keeps the report; empty: only the log remains
  extraArgs: []
  resources:
    requests:
      cpu: 2
      memory: 2Gi

serviceAccountName: ""
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  seccompProfile:
    type: RuntimeDefault
nodeSelector: {}
tolerations: []
affinity: {}
