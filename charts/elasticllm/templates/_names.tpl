{{- define "elasticllm.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{/* For objects outside the release's namespace, where another release may have the same name. */}}
{{- define "elasticllm.globalName" -}}
{{ .Release.Namespace }}:{{ include "elasticllm.name" . }}
{{- end }}

{{- define "elasticllm.labels" -}}
app.kubernetes.io/name: elasticllm
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{- define "elasticllm.metadata" -}}
name: {{ include "elasticllm.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "elasticllm.labels" . | nindent 2 }}
{{- end }}
