{{- if .Values.sweeper.enabled }}
{{- $sweeper := .Values.sweeper }}
{{- $args := list "sweep" (printf "--stuck-after=%d" (int $sweeper.stuckAfter)) }}
{{- with $sweeper.keepDays }}{{ $args = append $args (printf "--keep-days=%d" (int .)) }}{{ end }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "fanout.name" . }}-sweeper
  labels: {{- include "fanout.labels" (list . "sweeper") | nindent 4 }}
spec:
  schedule: {{ $sweeper.schedule | quote }}
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 300
  successfulJobsHistoryLimit: 1
  failedJobsHistoryLimit: 3
  jobTemplate:
    spec:
      activeDeadlineSeconds: {{ int $sweeper.timeout }}
      backoffLimit: 2
      template:
        {{- include "fanout.pod" (dict "root" . "component" "sweeper" "own" $sweeper
              "container" (dict "name" "sweeper" "args" $args) "spec" (dict "restartPolicy" "Never")) | nindent 8 }}
{{- end }}
