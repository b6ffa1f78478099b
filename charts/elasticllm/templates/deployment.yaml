{{- $tag := .Values.images.tag | default .Chart.AppVersion -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "elasticllm.metadata" . | nindent 2 }}
spec:
  # There is no leader election, so two must never run at once. Models serve on without one.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "elasticllm.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "elasticllm.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "elasticllm.name" . }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.images.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- range $key, $value := omit .Values.operator "resources" }}
      {{- if $value }}
      {{ $key }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      containers:
        - name: operator
          image: {{ .Values.images.operator }}:{{ $tag }}
          args:
            - operator
            - --worker-image={{ .Values.images.worker }}:{{ $tag }}
            - --gateway-image={{ .Values.images.operator }}:{{ $tag }}
            - --own-namespace={{ .Release.Namespace }}
            - --health-host=$(POD_IP)
            {{- with .Values.watchNamespace }}
            - --watch-namespace={{ . }}
            {{- end }}
            {{- range .Values.images.pullSecrets }}
            - --image-pull-secret={{ . }}
            {{- end }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: USER, value: elasticllm} # the user id has no passwd entry
          startupProbe:
            httpGet: {path: /healthz, port: 8080}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: 8080}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
