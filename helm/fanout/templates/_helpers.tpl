{{/* Names are <this>-workers and so on. 42 characters leave room for what controllers append to them. */}}
{{- define "fanout.name" -}}
{{- $name := .Values.fullnameOverride | default .Release.Name -}}
{{- if not (regexMatch "^[a-z]([a-z0-9-]{0,40}[a-z0-9])?$" $name) -}}
{{- fail (printf "%q cannot start the objects' names: set fullnameOverride to at most 42 of a-z, 0-9 and -, starting with a letter" $name) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{/* Takes (list $ component), or (list $) for the whole release. No version, which would restart every pod. */}}
{{- define "fanout.labels" -}}
app.kubernetes.io/name: fanout
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- range rest . }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{/* The enabled pools by component name, each with what it inherits. */}}
{{- define "fanout.pools" -}}
{{- $pools := dict -}}
{{- if .Values.workers.enabled }}{{ $_ := set $pools "workers" .Values.workers }}{{ end -}}
{{- range $name, $own := .Values.pools -}}
{{- $pool := mergeOverwrite (deepCopy $.Values.workers) (dict "enabled" true) (deepCopy $own) -}}
{{- if $pool.enabled }}{{ $_ := set $pools (printf "workers-%s" $name) $pool }}{{ end -}}
{{- end -}}
{{- toJson $pools -}}
{{- end }}

{{/* "true" if some pool is scaled by KEDA. */}}
{{- define "fanout.usesKeda" -}}
{{- $found := "" -}}
{{- range include "fanout.pools" . | fromJson }}{{ if eq .autoscaling.mode "keda" }}{{ $found = "true" }}{{ end }}{{ end -}}
{{- $found -}}
{{- end }}

{{- define "fanout.postgresSecret" -}}
{{ .Values.postgres.existingSecret | default (printf "%s-postgres" (include "fanout.name" .)) }}
{{- end }}

{{- define "fanout.apiSecret" -}}
{{ .Values.api.existingSecret | default (printf "%s-api" (include "fanout.name" .)) }}
{{- end }}

{{/* Takes (list variable secret key). */}}
{{- define "fanout.secretVariable" -}}
{{ toJson (dict "name" (first .) "valueFrom" (dict "secretKeyRef" (dict "name" (index . 1) "key" (last .)))) }}
{{- end }}

{{/* A map as JSON, with null for the word none. Helm itself drops a null from values. */}}
{{- define "fanout.bounds" -}}
{{ toJson . | replace ":\"none\"" ":null" }}
{{- end }}

{{/* Takes (list $ component budget). */}}
{{- define "fanout.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "fanout.name" (first .) }}-{{ index . 1 }}
  labels: {{- include "fanout.labels" (initial .) | nindent 4 }}
spec:
  maxUnavailable: {{ (last .).maxUnavailable }}
  # No pod is ready while the database is away, and that must not block the draining of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "fanout.labels" (initial .) | nindent 6 }}
{{- end }}

{{/*
Takes (list $ deployment replicas). The live count, unless the value has changed since the last release: the
Deployment's annotation remembers what it was.
*/}}
{{- define "fanout.replicas" -}}
{{- $live := lookup "apps/v1" "Deployment" (first .).Release.Namespace (index . 1) -}}
{{- $asked := toString (int (last .)) -}}
{{- if eq (dig "metadata" "annotations" "fanout/replicas" "" $live) $asked -}}
{{- $live.spec.replicas -}}
{{- else -}}
{{- $asked -}}
{{- end -}}
{{- end }}
