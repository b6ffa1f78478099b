# A patch for ../elasticllm.yaml, for a cluster with no GPU and no way to the hub:
#
#   kubectl patch --local -f manifests/elasticllm.yaml --type merge -o yaml \
#     --patch-file manifests/examples/cpu-overlay.yaml | kubectl apply -f -
spec:
  model: /models/SmolLM2-135M-Instruct
  servedModelName: HuggingFaceTB/SmolLM2-135M-Instruct
  modelVolume:
    hostPath: {path: /srv/models, type: Directory}
  engine: {device: cpu, dtype: float32, workerMemory: 640MiB}
