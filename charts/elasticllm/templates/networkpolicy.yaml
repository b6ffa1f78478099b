# Nothing calls the operator. It makes a policy of its own for each resource's workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "elasticllm.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "elasticllm.labels" . | nindent 6 }}
  policyTypes: [Ingress]
