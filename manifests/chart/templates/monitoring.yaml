{{- if .Values.monitoring.enabled }}
  {{- range (include "shunter.read" (list . "sources/monitoring/{pod-monitor,rules}.yaml") | fromJson).items }}
    {{- $_ := set .metadata "namespace" $.Release.Namespace }}
    {{- if $.Values.monitoring.labels }}{{ $_ := set .metadata "labels" $.Values.monitoring.labels }}{{ end }}
---
{{ toYaml . }}
  {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: shunter-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {grafana_dashboard: "1"}
data:
  shunter.json: {{ .Files.Get "sources/monitoring/dashboard.json" | quote }}
{{- end }}
