{{- if not .Values.database.existingSecret }}
{{- $postgres := .Values.postgres }}
{{- $name := printf "%s-postgres" (include "fanout.name" .) }}
{{- $labels := include "fanout.labels" (list . "postgres") }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  serviceName: {{ $name }}
  # Otherwise a pod that a bad setting keeps from starting is not replaced when the setting is put right.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "fanout.podBasics" (list . $postgres) | nindent 6 }}
      securityContext: {{- toYaml $postgres.podSecurityContext | nindent 8 }}
      terminationGracePeriodSeconds: 60
      containers:
        - name: postgres
          image: "{{ $postgres.image.repository }}:{{ include "fanout.tag" $postgres.image.tag }}"
          imagePullPolicy: {{ $postgres.image.pullPolicy }}
          args:
            - postgres
            {{- range $parameter, $value := $postgres.parameters }}
            - -c
            - {{ printf "%s=%s" $parameter (kindIs "string" $value | ternary $value (toJson $value)) | quote }}
            {{- end }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          resources: {{- toYaml $postgres.resources | nindent 12 }}
          env:
            - {name: POSTGRES_USER, value: fanout}
            - {name: POSTGRES_DB, value: fanout}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "fanout.postgresSecret" . | quote }}, key: {{ $postgres.passwordKey | quote }}}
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
        {{- with $postgres.storage.className }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests: {storage: {{ $postgres.storage.size | quote }}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: postgres, port: 5432, targetPort: postgres}
{{- end }}
