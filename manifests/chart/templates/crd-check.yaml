{{- /* Helm does not upgrade CRDs, and an older one would drop fields of the operator's only state. */}}
{{- with lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "trainjobs.trainer.kubeflow.org" }}
  {{- $theirs := (first .spec.versions).schema.openAPIV3Schema.properties.status.properties }}
  {{- $ours := (first ($.Files.Get "crds/trainjobs.yaml" | fromYaml).spec.versions).schema.openAPIV3Schema.properties.status.properties }}
  {{- range $field, $_ := $ours }}
    {{- if not (hasKey $theirs $field) }}
      {{- fail "the TrainJob CRD is an older one, or Kubeflow's; first run: helm show crds CHART | kubectl apply --server-side --force-conflicts -f -" }}
    {{- end }}
  {{- end }}
{{- end }}
