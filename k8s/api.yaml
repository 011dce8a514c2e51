---
# Source: fanout/templates/api.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: fanout-api
  labels:
    app.kubernetes.io/name: fanout
    app.kubernetes.io/instance: "fanout"
    app.kubernetes.io/component: api
spec:
  maxUnavailable: 1
  # No pod is ready while the database is away, and that must not block the draining of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: fanout
      app.kubernetes.io/instance: "fanout"
      app.kubernetes.io/component: api
---
# Source: fanout/templates/api.yaml
apiVersion: v1
kind: Service
metadata:
  name: fanout-api
  labels:
    app.kubernetes.io/name: fanout
    app.kubernetes.io/instance: "fanout"
    app.kubernetes.io/component: api
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: fanout
    app.kubernetes.io/instance: "fanout"
    app.kubernetes.io/component: api
  ports:
    - {name: http, port: 80, targetPort: http}
---
# Source: fanout/templates/api.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fanout-api
  labels:
    app.kubernetes.io/name: fanout
    app.kubernetes.io/instance: "fanout"
    app.kubernetes.io/component: api
  annotations:
    fanout/replicas: "1"
spec:
  replicas: 1
  progressDeadlineSeconds: 7200
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: fanout
      app.kubernetes.io/instance: "fanout"
      app.kubernetes.io/component: api
  template:
    metadata:
      labels:
        app.kubernetes.io/component: api
        app.kubernetes.io/instance: fanout
        app.kubernetes.io/name: fanout
      annotations:
        prometheus.io/path: /metrics
        prometheus.io/port: "8000"
        prometheus.io/scrape: "true"
    spec:
      automountServiceAccountToken: false
      # A Service named fanout-api would set FANOUT_API_* variables.
      enableServiceLinks: false
      securityContext:
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # Not a hook: one before the install finds no bundled database, and one after it never runs under --wait.
        - name: migrate
          args: [migrate, --wait, "600"]
          image: "fanout:0.3.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: 100m
              memory: 128Mi
          env:
            - name: FANOUT_DATABASE_URL
              value: postgresql://fanout@fanout-postgres:5432/fanout
            - name: FANOUT_LOG_LEVEL
              value: info
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef:
                  key: password
                  name: fanout
            - name: FANOUT_API_TOKEN
              valueFrom:
                secretKeyRef:
                  key: token
                  name: fanout
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      containers:
        - args:
          - serve
          - --host=0.0.0.0
          - --port=8000
          lifecycle:
            preStop:
              exec:
                command:
                - sleep
                - "3"
          name: api
          image: "fanout:0.3.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: 100m
              memory: 128Mi
          env:
            - name: FANOUT_DATABASE_URL
              value: postgresql://fanout@fanout-postgres:5432/fanout
            - name: FANOUT_LOG_LEVEL
              value: info
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef:
                  key: password
                  name: fanout
            - name: FANOUT_API_TOKEN
              valueFrom:
                secretKeyRef:
                  key: token
                  name: fanout
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
          ports:
            - {name: http, containerPort: 8000}
          # An app may take minutes to import. /healthz ignores the database, so an outage restarts nothing.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 8
            failureThreshold: 4
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
      volumes:
        - {name: tmp, emptyDir: {}}
