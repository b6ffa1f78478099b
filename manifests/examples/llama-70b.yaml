# For nodes with eight 80 GB GPUs. A pod takes a whole node, so that its workers share NVLink, and
# the operator arranges them in groups of 4 to 8. Not run on real GPU nodes.
#
#   kubectl create secret generic huggingface --from-literal=token=hf_...
apiVersion: elasticllm.io/v1alpha1
kind: ElasticLLM
metadata:
  name: llama-70b
spec:
  model: meta-llama/Llama-3.3-70B-Instruct
  hubTokenSecret: {name: huggingface}
  tensorParallel: {min: 4, max: 8}
  replicas: {min: 1, max: 4}
  maxWorkers: 16
  worker:
    gpusPerPod: 8
    resources:
      requests: {cpu: "32", memory: 128Gi, ephemeral-storage: 200Gi}
