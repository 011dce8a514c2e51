---
# Source: fanout/templates/postgres.yaml
apiVersion: v1
kind: Service
metadata:
  name: fanout-postgres
  labels:
    app.kubernetes.io/name: fanout
    app.kubernetes.io/instance: "fanout"
    app.kubernetes.io/component: postgres
spec:
  selector:
    app.kubernetes.io/name: fanout
    app.kubernetes.io/instance: "fanout"
    app.kubernetes.io/component: postgres
  ports:
    - {name: postgres, port: 5432, targetPort: postgres}
---
# Source: fanout/templates/postgres.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fanout-postgres
  labels:
    app.kubernetes.io/name: fanout
    app.kubernetes.io/instance: "fanout"
    app.kubernetes.io/component: postgres
spec:
  serviceName: fanout-postgres
  # Otherwise a pod that a bad setting keeps from starting is not replaced when the setting is put right.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: fanout
      app.kubernetes.io/instance: "fanout"
      app.kubernetes.io/component: postgres
  template:
    metadata:
      labels:
        app.kubernetes.io/name: fanout
        app.kubernetes.io/instance: "fanout"
        app.kubernetes.io/component: postgres
    spec:
      automountServiceAccountToken: false
      # A Service named fanout-api would set FANOUT_API_* variables.
      enableServiceLinks: false
      securityContext:
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 999
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile:
          type: RuntimeDefault
      terminationGracePeriodSeconds: 60
      containers:
        - name: postgres
          image: "postgres:17"
          imagePullPolicy: IfNotPresent
          args:
            - postgres
            - -c
            - "max_connections=300"
            - -c
            - "shared_buffers=256MB"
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
              cpu: 200m
              memory: 512Mi
          env:
            - {name: POSTGRES_USER, value: fanout}
            - {name: POSTGRES_DB, value: fanout}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: "fanout", key: "password"}
            # Below the volume's root, which Postgres does not own and which may hold lost+found.
            - {name: PGDATA, value: /var/lib/postgresql/data/pgdata}
          ports:
            - {name: postgres, containerPort: 5432}
          # Over TCP, which the server that sets up a new database does not offer. There is no liveness probe:
          # killing Postgres while it recovers only makes it start over.
          readinessProbe:
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=fanout]
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: socket, mountPath: /var/run/postgresql}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: socket, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: "10Gi"}
