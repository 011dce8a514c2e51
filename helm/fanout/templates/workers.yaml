{{- range $component, $pool := include "fanout.pools" . | fromJson }}
{{- $name := printf "%s-%s" (include "fanout.name" $) $component }}
{{- $counted := and (eq $pool.autoscaling.mode "none") (not (kindIs "invalid" $pool.replicas)) }}
{{- $args := list "worker" "--port=8000" (printf "--processes=%d" (int $pool.processes)) (printf "--threads=%d" (int $pool.threads)) }}
{{- with $pool.queues }}{{ $args = append $args (printf "--queues=%s" (join "," .)) }}{{ end }}
{{- with $pool.maxItemsPerProcess }}{{ $args = append $args (printf "--max-items-per-process=%d" (int .)) }}{{ end }}
{{- with $pool.maxMemoryPerProcess }}{{ $args = append $args (printf "--max-memory-per-process=%s" .) }}{{ end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "fanout.labels" (list $ $component) | nindent 4 }}
  {{- if $counted }}
  annotations:
    fanout/replicas: {{ int $pool.replicas | quote }}
  {{- end }}
spec:
  {{- if $counted }}
  replicas: {{ include "fanout.replicas" (list $ $name $pool.replicas) }}
  {{- end }}
  {{- include "fanout.rollout" $pool | nindent 2 }}
  selector:
    matchLabels: {{- include "fanout.labels" (list $ $component) | nindent 6 }}
  template:
    {{- /* The 10 seconds are for handing back what did not finish. */}}
    {{- include "fanout.pod" (dict "root" $ "component" $component "own" $pool "serves" true
          "container" (dict "name" "worker" "args" $args)
          "env" (list (dict "name" "FANOUT_GRACE" "value" (toString (int $pool.grace))))
          "spec" (dict "terminationGracePeriodSeconds" (add (int $pool.grace) 10))) | nindent 4 }}
{{- if $pool.disruptionBudget.enabled }}
---
{{ include "fanout.disruptionBudget" (list $ $component $pool.disruptionBudget) }}
{{- end }}
{{- end }}
