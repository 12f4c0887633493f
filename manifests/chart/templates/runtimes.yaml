{{- $wanted := printf "^(%s)$" (join "|" .Values.runtimes) }}
{{- range (include "shunter.read" (list . "sources/runtimes/*.yaml") | fromJson).items }}
  {{- if mustRegexMatch $wanted .metadata.name }}
    {{- range .spec.template.spec.replicatedJobs }}
      {{- include "shunter.pullSecrets" (list $ .template.spec.template.spec) }}
    {{- end }}
---
{{ toYaml . }}
  {{- end }}
{{- end }}
