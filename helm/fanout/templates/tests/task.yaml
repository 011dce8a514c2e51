{{- $args := list "submit" .Values.test.job "--watch" }}
{{- range $param, $value := .Values.test.params }}
{{- /* Kubernetes expands $(NAME) in args, and reads $$ as $. */}}
{{- $args = append $args (printf "--param=%s:=%s" $param (toJson $value) | replace "$" "$$") }}
{{- end }}
{{- $pod := include "fanout.pod" (dict "root" . "component" "test" "own" .Values.sweeper
      "container" (dict "name" "task" "args" $args)
      "spec" (dict "restartPolicy" "Never" "activeDeadlineSeconds" (int .Values.test.timeout))) | fromYaml }}
{{- include "fanout.test" (list . "task" $pod) }}
