{{- /* Not under crds/, which `helm upgrade` never updates. */}}
{{- if .Values.crd.install }}
{{ .Files.Get "files/crd.yaml" | trim }}
{{- end }}
