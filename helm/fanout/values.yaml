# docs/operations.md is the guide to this chart. A misspelt value is refused. Durations are seconds.

image:
  repository: fanout
  tag: ""  # The chart's appVersion if empty.
  pullPolicy: IfNotPresent
imagePullSecrets: []  # Also for the hook that makes the password and the token.

# The start of every object's name, in place of the release's.
fullnameOverride: ""

# MODULE:NAME of your Fanout app. If empty, the image's FANOUT_APP, or else the bundled jobs.
app: ""
logLevel: info

# Across all pods. These outrank the code, and `fanout queues set` and `fanout limits set` outrank these.
# The word none removes a bound.
caps: {}    # {extract: 20, synthetic: none}
limits: {}  # {llm: {concurrency: 8, rate: 600/minute}}

# Where files that are sent through the page are kept. The API, the workers and the sweeper must all reach it, so set
# one of the first two. With neither, uploads are off.
uploads:
  url: ""  # Such as s3://bucket/uploads. Its credentials go in `envFrom`, or come with `serviceAccountName`.
  existingClaim: ""  # A ReadWriteMany PersistentVolumeClaim that the pods' user may write to.
  # A claim may need `podSecurityContext.fsGroup: 10001`.
  maxFiles: null  # In one upload. 10000 if unset.
  maxFileSize: ""  # 1G if empty.
  maxSize: ""  # Of one upload. 20G if empty.

# For every pod that runs Fanout, in Kubernetes' own form. What only handlers need belongs under `workers`.
env: []
envFrom: []
volumes: []
volumeMounts: []
podLabels: {}
podAnnotations: {}
serviceAccountName: ""  # One that exists. Its token is not mounted.
# Containers, such as a proxy to the database, that start before Fanout's and stop after them. They get
# `securityContext` below for what they do not set. A startupProbe makes Fanout wait for one. Needs Kubernetes 1.29.
sidecars: []

# More manifests, each a map or a string, and rendered as a template.
extraObjects: []

# The default pool, <release>-workers. Other pools inherit all of this but `enabled`.
workers:
  enabled: true
  # If unset, a pool starts with one pod and Helm never touches the count. If set, an upgrade applies it only when
  # this value has changed. Ignored under autoscaling.
  # Taking it out, or replacing it with autoscaling, can drop the pool to one pod once.
  replicas: null
  queues: []  # All of the app's if empty.
  processes: 2
  threads: 8  # In each process.
  # For parsers that leak: replace a process after this many items, or above a size such as 400Mi. 0 and "" mean never.
  maxItemsPerProcess: 0
  maxMemoryPerProcess: ""
  # How long running items get to finish when a pod stops. Kubernetes is told to wait 10 seconds more.
  # A pod stops as soon as its items have ended.
  grace: 600
  image: {}  # Fields that differ from `image`.
  resources:
    requests: {cpu: 200m, memory: 256Mi}
    limits: {memory: 4Gi}  # Room for two documents that need OCR.
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  strategy: {}  # If empty, a rolling update with `maxUnavailable: 0`, which lets a migration drain the old pods.
  disruptionBudget:
    enabled: true
    maxUnavailable: 25%
  # Aims for one thread for each unit of demand: due plus running work, up to each queue's cap.
  # On a queue with per_process, it aims for one process for that many items.
  autoscaling:
    mode: none  # none, keda or hpa
    minReplicas: 0  # An HPA cannot go below 1, and is given 1 for 0.
    maxReplicas: 10
    behavior: {}  # An HPA's `behavior`, in both modes.
    keda:
      pollingInterval: 10
      cooldownPeriod: 300  # With no demand for this long, the pool goes to zero.
    hpa:
      metricLabels: {}  # More labels to select fanout_queue_demand by, for two releases in one namespace.

# More pools, each a Deployment named <release>-workers-<name>. A list replaces the inherited one; a map is merged.
pools: {}
#  pdf: {queues: [extract], processes: 4, threads: 1, nodeSelector: {workload: cpu}}

# The HTTP API, the web page, and the metrics of the queues.
api:
  enabled: true
  replicas: 1
  # A Secret that holds the bearer token. If empty, the chart generates one and keeps it.
  existingSecret: ""
  tokenKey: token
  readTokenKey: ""  # Name a second key of that Secret, such as read-token, to have a token that may only read.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 2Gi}  # Room for two large workbooks.
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  disruptionBudget:
    enabled: true
    maxUnavailable: 1
  service:
    type: ClusterIP
    port: 80
    annotations: {}
  ingress:
    enabled: false
    className: ""
    host: ""
    tlsSecret: ""
    # Event streams, uploads and downloads must pass as they flow. Other controllers ignore these.
    annotations:
      nginx.ingress.kubernetes.io/proxy-buffering: "off"
      nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
      nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
      nginx.ingress.kubernetes.io/proxy-body-size: "0"  # The API has its own limit, and says what it is.
  # A route of the Gateway API, 1.2 or newer.
  httpRoute:
    enabled: false
    parentRefs: []  # [{name: public, namespace: gateways}]
    hostnames: []

sweeper:
  enabled: true
  schedule: "*/10 * * * *"
  stuckAfter: 7200  # A task with no progress for this long, and no good reason, is closed.
  keepDays: null  # Delete tasks that closed this many days ago. Everything is kept if unset.
  timeout: 540  # A run that hangs is ended before the next is due.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# Each worker and API pod brings the schema up to date before it starts. Turn this off to run `fanout migrate`
# yourself; pods then wait for the schema.
migrations:
  enabled: true

# Your own database. Naming a Secret here leaves the bundled one out.
database:
  existingSecret: ""
  urlKey: url
  listenUrlKey: ""  # The key of a second, direct URL, when the first goes through PgBouncer.
  # The key of a URL for KEDA alone, or `urlKey` if empty. KEDA has its own driver, so it needs a postgresql:// URL that
  # works from its own namespace, with no sidecar and no parameter such as pgbouncer=true.
  # Through a pooler it needs ?default_query_exec_mode=simple_protocol.
  kedaUrlKey: ""

# The bundled database: one pod, with no replica and no backup. Fanout's pods have its password in PGPASSWORD.
postgres:
  image:
    repository: postgres
    tag: "17"
    pullPolicy: IfNotPresent
  # A Secret that holds the password. If empty, the chart generates one and keeps it.
  existingSecret: ""
  passwordKey: password
  parameters:
    max_connections: 300
    shared_buffers: 256MB
  storage:
    size: 10Gi
    className: ""  # The cluster's default if empty.
  resources:
    requests: {cpu: 200m, memory: 512Mi}
    limits: {memory: 2Gi}
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 999
    runAsGroup: 999
    fsGroup: 999
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

monitoring:
  scrapeAnnotations: true  # Left out when the PodMonitor is on, so that nothing is counted twice.
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  # ConfigMaps for Grafana's sidecar.
  dashboards:
    enabled: false
    labels: {grafana_dashboard: "1"}
    annotations: {}

# Closes the release's pods to all but each other and these peers. Traffic going out is not restricted.
networkPolicy:
  enabled: false
  apiFrom: []       # Your ingress controller, and programs that call the API.
  metricsFrom: []   # Prometheus.
  postgresFrom: []  # Programs that submit through the bundled database.
  kedaNamespace: keda  # Let in to the bundled database when a pool uses KEDA.

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# The task that `helm test` runs. With your own app, name one of its jobs.
test:
  job: synthetic
  params: {}
  timeout: 240
