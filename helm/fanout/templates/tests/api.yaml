{{- if .Values.api.enabled }}
{{- $url := printf "http://%s-api:%d/queues" (include "fanout.name" .) (int .Values.api.service.port) }}
{{- $token := include "fanout.secretVariable" (list "FANOUT_API_TOKEN" (include "fanout.apiSecret" .) .Values.api.tokenKey) | fromJson }}
{{- $script := `import os, sys, urllib.request as http
asked = http.Request(sys.argv[1], headers={"Authorization": "Bearer " + os.environ["FANOUT_API_TOKEN"].strip()})
print(http.build_opener(http.ProxyHandler({})).open(asked, timeout=30).read().decode())` }}
{{- $pod := include "fanout.pod" (dict "root" . "component" "test" "own" .Values.sweeper "env" (list $token)
      "container" (dict "name" "api" "command" (list "python" "-c" $script $url))
      "spec" (dict "restartPolicy" "Never")) | fromYaml }}
{{- include "fanout.test" (list . "api" $pod) }}
{{- end }}
