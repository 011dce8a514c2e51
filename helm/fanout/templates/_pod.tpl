{{/*
The pod template of everything that runs Fanout. Takes a dict:
  root, component
  own        that component's values
  container  its name and its args or command
  env        variables that only this component gets
  serves     whether it stays up, answering on port 8000
  spec       more fields of the pod's spec
*/}}
{{- define "fanout.pod" -}}
{{- $values := .root.Values -}}
{{- $annotations := dict -}}
{{- if and .serves $values.monitoring.scrapeAnnotations (not $values.monitoring.podMonitor.enabled) -}}
{{- $annotations = dict "prometheus.io/scrape" "true" "prometheus.io/port" "8000" "prometheus.io/path" "/metrics" -}}
{{- end -}}
{{- $labels := include "fanout.labels" (list .root .component) | fromYaml -}}
metadata:
  labels: {{- mergeOverwrite dict $values.podLabels (.own.podLabels | default dict) $labels | toYaml | nindent 4 }}
  {{- with mergeOverwrite $annotations $values.podAnnotations (.own.podAnnotations | default dict) }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .spec }}{{ toYaml . | nindent 2 }}{{ end }}
  {{- with $values.serviceAccountName }}
  serviceAccountName: {{ . | quote }}
  {{- end }}
  {{- include "fanout.podBasics" (list .root .own) | nindent 2 }}
  securityContext: {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- $migrates := and .serves $values.migrations.enabled }}
  {{- if and $values.sidecars (semverCompare "<1.29.0-0" .root.Capabilities.KubeVersion.Version) }}
  {{- fail (printf "sidecars need Kubernetes 1.29 or newer, and this is %s" .root.Capabilities.KubeVersion.Version) }}
  {{- end }}
  {{- if or $migrates $values.sidecars }}
  initContainers:
  {{- end }}
    {{- /* Kubernetes starts such a container first, stops it last, and does not let it keep a Job from ending. */}}
    {{- range $values.sidecars }}
    - {{ mergeOverwrite (dict "securityContext" (deepCopy $values.securityContext)) . (dict "restartPolicy" "Always") | toYaml | indent 6 | trim }}
    {{- end }}
  {{- if $migrates }}
    # Not a hook: one before the install finds no bundled database, and one after it never runs under --wait.
    - name: migrate
      args: [migrate, --wait, "600"]
      {{- include "fanout.container" . | nindent 6 }}
  {{- end }}
  containers:
    - {{ toYaml .container | indent 6 | trim }}
      {{- include "fanout.container" . | nindent 6 }}
      {{- if .serves }}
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
      {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- with ($values.uploads).existingClaim }}
    - {name: fanout-uploads, persistentVolumeClaim: {claimName: {{ . | quote }} }}
    {{- end }}
    {{- with concat $values.volumes (.own.volumes | default list) }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{/* Takes (list $ own). What the database's pod shares with the others. */}}
{{- define "fanout.podBasics" -}}
automountServiceAccountToken: false
# A Service named fanout-api would set FANOUT_API_* variables.
enableServiceLinks: false
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $field, $value := pick (last .) "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" }}
{{- if $value }}{{ dict $field $value | toYaml | nindent 0 }}{{ end }}
{{- end }}
{{- end }}

{{- define "fanout.containerBasics" -}}
{{- $values := .root.Values -}}
{{- $image := mergeOverwrite dict $values.image (.own.image | default dict) -}}
image: "{{ $image.repository }}:{{ include "fanout.tag" ($image.tag | default .root.Chart.AppVersion) }}"
imagePullPolicy: {{ $image.pullPolicy }}
securityContext: {{- toYaml $values.securityContext | nindent 2 }}
resources: {{- toYaml (.own.resources | default dict) | nindent 2 }}
{{- end }}

{{- define "fanout.container" -}}
{{- $values := .root.Values -}}
{{ include "fanout.containerBasics" . }}
env: {{- include "fanout.env" . | nindent 2 }}
{{- with concat $values.envFrom (.own.envFrom | default list) }}
envFrom: {{- toYaml . | nindent 2 }}
{{- end }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- if ($values.uploads).existingClaim }}
  - {name: fanout-uploads, mountPath: /var/lib/fanout/uploads}
  {{- end }}
  {{- with concat $values.volumeMounts (.own.volumeMounts | default list) }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{/* A tag such as 20260101 arrives as a float, which would print with an exponent. */}}
{{- define "fanout.tag" -}}
{{ toJson . | trimAll "\"" }}
{{- end }}

{{- define "fanout.env" -}}
{{- $values := .root.Values -}}
{{- $plain := dict "FANOUT_LOG_LEVEL" $values.logLevel -}}
{{- with $values.app }}{{ $_ := set $plain "FANOUT_APP" . }}{{ end -}}
{{- with $values.caps }}{{ $_ := set $plain "FANOUT_CAPS" (include "fanout.bounds" .) }}{{ end -}}
{{- with $values.limits }}{{ $_ := set $plain "FANOUT_LIMITS" (include "fanout.bounds" .) }}{{ end -}}
{{- $uploads := $values.uploads | default dict -}}
{{- if and $uploads.url $uploads.existingClaim }}{{ fail "set uploads.url or uploads.existingClaim, not both" }}{{ end -}}
{{- with $uploads.url }}{{ $_ := set $plain "FANOUT_UPLOADS" . }}{{ end -}}
{{- if $uploads.existingClaim }}{{ $_ := set $plain "FANOUT_UPLOADS" "/var/lib/fanout/uploads" }}{{ end -}}
{{- with $uploads.maxFiles }}{{ $_ := set $plain "FANOUT_UPLOAD_MAX_FILES" (toString (int .)) }}{{ end -}}
{{- with $uploads.maxFileSize }}{{ $_ := set $plain "FANOUT_UPLOAD_MAX_FILE_SIZE" . }}{{ end -}}
{{- with $uploads.maxSize }}{{ $_ := set $plain "FANOUT_UPLOAD_MAX_SIZE" . }}{{ end -}}
{{- $secret := list -}}
{{- if $values.database.existingSecret -}}
{{- $secret = append $secret (list "FANOUT_DATABASE_URL" $values.database.existingSecret $values.database.urlKey) -}}
{{- with $values.database.listenUrlKey }}{{ $secret = append $secret (list "FANOUT_LISTEN_URL" $values.database.existingSecret .) }}{{ end -}}
{{- else -}}
{{- /* The password stays out of the URL, where some of its characters would need escaping. */ -}}
{{- $_ := set $plain "FANOUT_DATABASE_URL" (printf "postgresql://fanout@%s-postgres:5432/fanout" (include "fanout.name" .root)) -}}
{{- $secret = append $secret (list "PGPASSWORD" (include "fanout.postgresSecret" .root) $values.postgres.passwordKey) -}}
{{- end -}}
{{- $all := list -}}
{{- range $name, $value := $plain }}{{ $all = append $all (dict "name" $name "value" $value) }}{{ end -}}
{{- range $secret }}{{ $all = append $all (include "fanout.secretVariable" . | fromJson) }}{{ end -}}
{{- /* The last of each name wins. Server-side apply refuses a list that has one twice. */ -}}
{{- $kept := list -}}
{{- $seen := dict -}}
{{- range concat $all (.env | default list) $values.env (.own.env | default list) | reverse -}}
{{- if not (hasKey $seen .name) }}{{ $kept = prepend $kept . }}{{ $_ := set $seen .name true }}{{ end -}}
{{- end -}}
{{- toYaml $kept -}}
{{- end }}

{{/* Takes (list $ name template). The pod stays until the next test, so that its log can be read. */}}
{{- define "fanout.test" -}}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" -}}
{{- $name := printf "%s-test-%s" (include "fanout.name" (first .)) (index . 1) -}}
{{- merge (dict "apiVersion" "v1" "kind" "Pod" "metadata" (dict "name" $name "annotations" $hook)) (last .) | toYaml -}}
{{- end }}

{{/*
Takes a component's values. A new pod's migration waits for the old workers to finish what they hold, which can take a
listing's timeout of an hour. No old pod may be stopped before that.
*/}}
{{- define "fanout.rollout" -}}
progressDeadlineSeconds: 7200
strategy: {{- .strategy | default (dict "rollingUpdate" (dict "maxUnavailable" 0)) | toYaml | nindent 2 }}
{{- end }}
