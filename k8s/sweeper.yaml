---
# Source: fanout/templates/sweeper.yaml
apiVersion: batch/v1
kind: CronJob
metadata:
  name: fanout-sweeper
  labels:
    app.kubernetes.io/name: fanout
    app.kubernetes.io/instance: "fanout"
    app.kubernetes.io/component: sweeper
spec:
  schedule: "*/10 * * * *"
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 300
  successfulJobsHistoryLimit: 1
  failedJobsHistoryLimit: 3
  jobTemplate:
    spec:
      activeDeadlineSeconds: 540
      backoffLimit: 2
      template:
        metadata:
          labels:
            app.kubernetes.io/component: sweeper
            app.kubernetes.io/instance: fanout
            app.kubernetes.io/name: fanout
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          # A Service named fanout-api would set FANOUT_API_* variables.
          enableServiceLinks: false
          securityContext:
            runAsGroup: 10001
            runAsNonRoot: true
            runAsUser: 10001
            seccompProfile:
              type: RuntimeDefault
          containers:
            - args:
              - sweep
              - --stuck-after=7200
              name: sweeper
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
                  memory: 512Mi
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
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
          volumes:
            - {name: tmp, emptyDir: {}}
