# The weights take a fifth of an 80 GB GPU, so widening would add little cache: add replicas.
# Not run on real GPU nodes.
#
#   kubectl create secret generic huggingface --from-literal=token=hf_...
apiVersion: elasticllm.io/v1alpha1
kind: ElasticLLM
metadata:
  name: llama-8b
spec:
  model: meta-llama/Llama-3.1-8B-Instruct
  hubTokenSecret: {name: huggingface}
  replicas: {min: 1, max: 4}
  worker:
    resources:
      requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 40Gi}
