{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $name := include "fanout.name" . }}
{{- $release := dict "podSelector" (dict "matchLabels" (include "fanout.labels" (list .) | fromYaml)) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "fanout.labels" (list .) | nindent 4 }}
spec:
  {{- toYaml $release | nindent 2 }}
  policyTypes: [Ingress]
  {{- /* A rule with no peers would let everyone in. */}}
  {{- with $policy.metricsFrom }}
  ingress:
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: 8000}]
  {{- end }}
{{- $doors := dict }}
{{- if .Values.api.enabled }}
{{- $_ := set $doors "api" (dict "port" 8000 "from" $policy.apiFrom) }}
{{- end }}
{{- if not .Values.database.existingSecret }}
{{- $from := $policy.postgresFrom }}
{{- if include "fanout.usesKeda" . }}
{{- $from = append $from (dict "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" $policy.kedaNamespace))) }}
{{- end }}
{{- $_ := set $doors "postgres" (dict "port" 5432 "from" $from) }}
{{- end }}
{{- range $component, $door := $doors }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-{{ $component }}
  labels: {{- include "fanout.labels" (list $ $component) | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "fanout.labels" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{- prepend $door.from $release | toYaml | nindent 8 }}
      ports: [{port: {{ $door.port }}}]
{{- end }}
{{- end }}
