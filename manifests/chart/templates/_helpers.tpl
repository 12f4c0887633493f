{{/*
The chart has no manifests of its own. It reads kustomize's, through the links in sources/.
Given the root and a glob, this gives their objects as JSON under "items", with the release's
namespace and images.
*/}}
{{- define "shunter.read" -}}
{{- $root := index . 0 -}}
{{- $images := $root.Values.images -}}
{{- $image := printf "%s/shunter-${1}:%s" (trimSuffix "/" $images.registry) ($images.tag | default $root.Chart.AppVersion) -}}
{{- $items := list -}}
{{- range $path, $_ := $root.Files.Glob (index . 1) -}}
  {{- if ne (base $path) "kustomization.yaml" -}}
    {{- $text := $root.Files.Get $path | replace "namespace: kubeflow-system" (printf "namespace: %q" $root.Release.Namespace) -}}
    {{- if $images.cpuOnly -}}
      {{- $text = regexReplaceAll "(localhost/shunter-(trainer|torchtune)):" $text "${1}-cpu:" -}}
    {{- end -}}
    {{- range regexReplaceAll "localhost/shunter-([a-z-]+):\\S+" $text $image | splitList "\n---\n" -}}
      {{- $items = append $items (fromYaml .) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- dict "items" $items | toJson -}}
{{- end -}}

{{/* Given the root and a pod's spec, sets its pull secrets. */}}
{{- define "shunter.pullSecrets" -}}
{{- $references := list -}}
{{- range (index . 0).Values.images.pullSecrets -}}
  {{- $references = append $references (dict "name" .) -}}
{{- end -}}
{{- if $references -}}
  {{- $_ := set (index . 1) "imagePullSecrets" $references -}}
{{- end -}}
{{- end -}}
