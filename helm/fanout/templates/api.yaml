{{- if .Values.api.enabled }}
{{- $api := .Values.api }}
{{- $name := printf "%s-api" (include "fanout.name" .) }}
{{- $labels := include "fanout.labels" (list . "api") }}
{{- $tokens := list (include "fanout.secretVariable" (list "FANOUT_API_TOKEN" (include "fanout.apiSecret" .) $api.tokenKey) | fromJson) }}
{{- with $api.readTokenKey }}
{{- if eq . $api.tokenKey }}{{ fail "api.readTokenKey must differ from api.tokenKey" }}{{ end }}
{{- $tokens = append $tokens (include "fanout.secretVariable" (list "FANOUT_READ_TOKEN" (include "fanout.apiSecret" $) .) | fromJson) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  annotations:
    fanout/replicas: {{ int $api.replicas | quote }}
spec:
  replicas: {{ include "fanout.replicas" (list . $name $api.replicas) }}
  {{- include "fanout.rollout" $api | nindent 2 }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    {{- /* The sleep lets proxies stop sending requests before the server stops taking them. */}}
    {{- include "fanout.pod" (dict "root" . "component" "api" "own" $api "serves" true "env" $tokens
          "container" (dict "name" "api" "args" (list "serve" "--host=0.0.0.0" "--port=8000")
            "lifecycle" (dict "preStop" (dict "exec" (dict "command" (list "sleep" "3")))))) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  {{- with $api.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $api.service.type }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: {{ $api.service.port }}, targetPort: http}
{{- if $api.disruptionBudget.enabled }}
---
{{ include "fanout.disruptionBudget" (list . "api" $api.disruptionBudget) }}
{{- end }}
{{- if ($api.httpRoute).enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not $api.httpRoute.parentRefs }}{{ fail "api.httpRoute.parentRefs is needed with api.httpRoute.enabled" }}{{ end }}
  parentRefs: {{- toYaml $api.httpRoute.parentRefs | nindent 4 }}
  {{- with $api.httpRoute.hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: /}
      backendRefs:
        - {group: "", kind: Service, name: {{ $name }}, port: {{ $api.service.port }}, weight: 1}
      # None, since a gateway's default would cut off event streams, uploads and downloads.
      timeouts: {request: 0s}
{{- end }}
{{- if $api.ingress.enabled }}
{{- $host := required "api.ingress.host is needed with api.ingress.enabled" $api.ingress.host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  {{- with $api.ingress.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $api.ingress.className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  {{- with $api.ingress.tlsSecret }}
  tls:
    - {hosts: [{{ $host | quote }}], secretName: {{ . | quote }}}
  {{- end }}
  rules:
    - host: {{ $host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $name }}, port: {name: http}}
{{- end }}
{{- end }}
