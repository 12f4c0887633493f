{{- $operator := .Values.operator }}
{{- range (include "shunter.read" (list . "sources/base/*.yaml") | fromJson).items }}
  {{- $objects := list . }}
  {{- $_ := merge .metadata (dict "labels" (dict "app.kubernetes.io/part-of" "shunter")) }}
  {{- if eq .kind "Deployment" }}
    {{- $pod := .spec.template.spec }}
    {{- $container := first $pod.containers }}
    {{- $_ := set .spec "replicas" $operator.replicas }}
    {{- $_ := mergeOverwrite $container.resources $operator.resources }}
    {{- range $.Values.namespaces }}
      {{- $_ := append $container.args (printf "--namespace=%s" .) | set $container "args" }}
    {{- end }}
    {{- $_ := concat $container.args $operator.args | set $container "args" }}
    {{- range $key, $value := pick $operator "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- if $value }}{{ $_ := set $pod $key $value }}{{ end }}
    {{- end }}
    {{- include "shunter.pullSecrets" (list $ $pod) }}
    {{- if $operator.disruptionBudget }}
      {{- $spec := dict "maxUnavailable" 1 "selector" .spec.selector }}
      {{- $objects = dict "apiVersion" "policy/v1" "kind" "PodDisruptionBudget" "metadata" .metadata "spec" $spec | append $objects }}
    {{- end }}
  {{- else if and $.Values.namespaces (eq .kind "ClusterRoleBinding") (eq .metadata.name "shunter-operator") }}
    {{- $binding := . }}
    {{- $objects = list }}
    {{- range $.Values.namespaces }}
      {{- $objects = dict "kind" "RoleBinding" "metadata" (dict "namespace" .) | mergeOverwrite (deepCopy $binding) | append $objects }}
    {{- end }}
  {{- else if and $.Values.namespaces (eq .kind "ClusterRole") (eq .metadata.name "shunter-operator-runtimes") }}
    {{- $_ := without (first .rules).verbs "patch" | set (first .rules) "verbs" }}
  {{- end }}
  {{- range $objects }}
---
{{ toYaml . }}
  {{- end }}
{{- end }}
