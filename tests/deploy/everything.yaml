# Every option of the chart switched on, but for an external database, which replaces the bundled one.
image: {repository: team/jobs, tag: 20260101, pullPolicy: Always}
imagePullSecrets: [{name: pull}]
app: jobs:app
logLevel: debug
caps: {extract: 1000000, synthetic: none}
limits:
  llm: {concurrency: 8, rate: 600/minute}
  parser: {concurrency: none}
env: [{name: TZ, value: UTC}]
envFrom: [{configMapRef: {name: shared}}]
volumes: [{name: certificates, secret: {secretName: certificates}}]
volumeMounts: [{name: certificates, mountPath: /certificates}]
podLabels: {team: data}
podAnnotations: {owner: data}
serviceAccountName: jobs
sidecars:
  - {name: proxy, image: team/proxy:2, volumeMounts: [{name: tmp, mountPath: /tmp}]}
extraObjects:
  - {apiVersion: v1, kind: ServiceAccount, metadata: {name: jobs, namespace: "{{ .Release.Namespace }}"}}
  - |
    apiVersion: v1
    kind: ConfigMap
    metadata:
      name: shared
      labels: {{- include "fanout.labels" (list .) | nindent 4 }}

workers:
  replicas: 3
  grace: 120
  env: [{name: FANOUT_LOG_LEVEL, value: warning}]
  envFrom: [{secretRef: {name: llm}}]
  volumes: [{name: documents, persistentVolumeClaim: {claimName: documents}}]
  volumeMounts: [{name: documents, mountPath: /documents, readOnly: true}]
  podLabels: {role: work}
  podAnnotations: {drain: slow}
  nodeSelector: {workload: batch}
  tolerations: [{key: batch, operator: Exists}]
  affinity: &affinity
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 1
          preference: {matchExpressions: [{key: disk, operator: In, values: [ssd]}]}
  topologySpreadConstraints: &spread
    - {maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: ScheduleAnyway}
  priorityClassName: low
  strategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  autoscaling:
    behavior: {scaleDown: {stabilizationWindowSeconds: 60}}
pools:
  pdf:
    queues: [extract, ocr]
    processes: 4
    threads: 1
    grace: 0
    image: {tag: gpu}
    tolerations: []
    disruptionBudget: {enabled: false}
    autoscaling: {mode: keda, maxReplicas: 5}
  load:
    queues: [synthetic]
    autoscaling: {mode: hpa, hpa: {metricLabels: {release: demo}}}

api:
  replicas: 2
  existingSecret: access
  tokenKey: bearer
  env: [{name: ONLY_API, value: "1"}]
  podAnnotations: {front: "yes"}
  nodeSelector: {workload: web}
  tolerations: [{key: web, operator: Exists}]
  affinity: *affinity
  topologySpreadConstraints: *spread
  priorityClassName: high
  service: {type: LoadBalancer, port: 8080, annotations: {internal: "true"}}
  ingress: {enabled: true, className: nginx, host: fanout.example.com, tlsSecret: tls}
  httpRoute: {enabled: true, parentRefs: [{name: public, namespace: gateways}], hostnames: [fanout.example.com]}
sweeper:
  stuckAfter: 1000000
  keepDays: 30
  podAnnotations: {sidecar: "false"}
  nodeSelector: {workload: batch}
  tolerations: [{key: batch, operator: Exists}]
  affinity: *affinity
  priorityClassName: low
postgres:
  existingSecret: access
  parameters: {max_wal_size: 4GB, autovacuum_freeze_max_age: 400000000, jit: false}
  storage: {size: 50Gi, className: fast}
  nodeSelector: {workload: data}
  tolerations: [{key: data, operator: Exists}]
  affinity: *affinity
  priorityClassName: high
monitoring:
  podMonitor: {enabled: true, labels: {release: prometheus}}
  prometheusRule: {enabled: true, labels: {release: prometheus}}
  dashboards: {enabled: true, annotations: {grafana_folder: Fanout}}
networkPolicy:
  enabled: true
  apiFrom: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ingress}}}]
  metricsFrom: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
  postgresFrom: [{podSelector: {matchLabels: {app: producer}}}]
test:
  job: papers
  params: {question: "Is $(HOME) 'text'?", count: 3}
