{{- /* The password and the tokens are made in the cluster, so that every render of the chart is the same. */}}
{{- $wanted := dict }}
{{- if not (or .Values.database.existingSecret .Values.postgres.existingSecret) }}
{{- $_ := set $wanted (include "fanout.postgresSecret" .) (list .Values.postgres.passwordKey) }}
{{- end }}
{{- if and .Values.api.enabled (not .Values.api.existingSecret) }}
{{- $_ := set $wanted (include "fanout.apiSecret" .) (list .Values.api.tokenKey .Values.api.readTokenKey | compact) }}
{{- end }}
{{- if $wanted }}
{{- $name := printf "%s-secrets" (include "fanout.name" .) }}
{{- $labels := include "fanout.labels" (list . "secrets") | fromYaml }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $metadata := dict "name" $name "labels" $labels "annotations" $hook }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- toYaml $metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: {{ keys $wanted | sortAlpha | toJson }}
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: batch/v1
kind: Job
metadata: {{- merge (dict "annotations" (dict "helm.sh/hook-weight" "1")) $metadata | toYaml | nindent 2 }}
spec:
  backoffLimit: 3
  # Where nothing runs hooks, a Job that stayed would refuse the next release's image.
  ttlSecondsAfterFinished: 600
  template:
    metadata:
      labels: {{- merge dict $labels .Values.podLabels | toYaml | nindent 8 }}
      {{- with merge dict .Values.sweeper.podAnnotations .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    # No env, volumes or sidecars: what they name may be a part of the release, which does not exist yet.
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      {{- include "fanout.podBasics" (list . .Values.sweeper) | fromYaml
            | merge (dict "automountServiceAccountToken" true) | toYaml | nindent 6 }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: secrets
          {{- include "fanout.containerBasics" (dict "root" . "own" .Values.sweeper) | nindent 10 }}
          command:
            - python
            - -Ic
            - | {{- .Files.Get "files/make_secrets.py" | trim | nindent 14 }}
            - {{ toJson $wanted | quote }}
{{- end }}
{{- /* Helm would delete a Secret that an earlier release of the chart rendered, so such a one stays in the release. */}}
{{- range $name, $_ := $wanted }}
{{- $live := lookup "v1" "Secret" $.Release.Namespace $name }}
{{- if eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $live) $.Release.Name }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- toYaml $live.metadata.labels | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
data: {{- toYaml $live.data | nindent 2 }}
{{- end }}
{{- end }}
