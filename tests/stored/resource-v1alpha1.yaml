# Every field of the first release. Never change it: it stands for the resources that users have.
apiVersion: elasticllm.io/v1alpha1
kind: ElasticLLM
metadata: {name: chat, namespace: team, uid: 5d0c1b1e-7a52-4f0b-9d59-0e6f6f1f2a10, generation: 3}
spec:
  model: org/model
  servedModelName: chat
  modelVolume: {persistentVolumeClaim: {claimName: checkpoints}}
  cacheVolume: {persistentVolumeClaim: {claimName: hub-cache}}
  hubTokenSecret: {name: huggingface, key: token}
  tlsSecretName: chat-tls
  tensorParallel: {min: 2, max: 4}
  replicas: {min: 1, max: 3}
  maxWorkers: 12
  workers: 2
  spares: 1
  autoscaling:
    enabled: true
    policy: cost
    targetTtftSeconds: 2
    targetTpotSeconds: 0.05
    widenAbove: 0.9
    widenAfterSeconds: 3
    narrowBelow: 0.4
    narrowAfterSeconds: 60
  rolloutStrategy: ReplaceInPlace
  scheduleTimeoutSeconds: 600
  paused: false
  engine:
    revision: main
    tokenizer: org/tokenizer
    downloadDir: /cache/hub
    loadFormat: auto
    dtype: bfloat16
    device: cuda
    numShards: 4
    maxModelLen: 4096
    workerMemory: 20Gi
    gpuMemoryUtilization: 0.8
    numGpuBlocksOverride: 2048
    swapSpace: 4
    maxNumSeqs: 128
    maxNumBatchedTokens: 2048
    enablePrefixCaching: false
    enforceEager: true
    useMac: false
  worker:
    gpusPerPod: 2
    image: registry.example.com/worker:0.1.0
    resources: {requests: {cpu: 4, memory: 32Gi}, limits: {memory: 64Gi}}
    podTemplate: {spec: {nodeSelector: {pool: gpu}}}
  gateway:
    replicas: 3
    apiKeySecret: {name: chat-key, key: apiKey}
    extraArgs: [--max-queued-requests=1024]
    image: registry.example.com/operator:0.1.0
    resources: {requests: {cpu: 500m}, limits: {memory: 1Gi}}
    podTemplate: {metadata: {labels: {team: search}}}
status:
  observedGeneration: 3
  conditions:
    - type: Ready
      status: "True"
      reason: Serving
      message: requests are served
      observedGeneration: 3
      lastTransitionTime: "2026-01-01T00:00:00Z"
  summary: Serving
  url: http://chat.team.svc:8000
  model: org/model
  revision: cccccccccccccccccccccccccccccccccccccccc
  requestedRevision: main
  shape: [2]
  groups:
    - name: a1b2c3
      epoch: 2
      cacheTokens: 32768
      allReduceMicroseconds: 12
      workers:
        - {pod: chat-worker-0a1b2c, node: gpu-1, address: "10.0.0.1:50051", shards: [0, 1]}
        - {pod: chat-worker-0a1b2c, node: gpu-1, address: "10.0.0.1:50052", shards: [2, 3]}
  workers: 2
  spares: 2
  cacheUsagePercent: 25
  lastReshape:
    fromShape: [4]
    toShape: [2]
    reason: at most 0 KV blocks in use for 60 s
    pauseSeconds: 0.006
    durationSeconds: 0.9
    bytesMoved: 179306496
    time: "2026-01-01T00:05:00Z"
  lastDecision: at most 0 KV blocks in use for 60 s
  selector: elasticllm.io/name=chat,app.kubernetes.io/component=worker
