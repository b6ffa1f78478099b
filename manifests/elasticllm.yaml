apiVersion: elasticllm.io/v1alpha1
kind: ElasticLLM
metadata:
  name: chat
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  tensorParallel: {min: 1, max: 3}
