{{- $own := ternary (list .Release.Namespace) list .Values.networkPolicies.operator }}
{{- range $file, $namespaces := dict "policy-operator" $own "policies-jobs" .Values.networkPolicies.jobNamespaces }}
  {{- range $namespace := $namespaces }}
    {{- range (include "shunter.read" (list $ (printf "sources/extras/network-%s.yaml" $file)) | fromJson).items }}
      {{- $_ := set .metadata "namespace" $namespace }}
---
{{ toYaml . }}
    {{- end }}
  {{- end }}
{{- end }}
