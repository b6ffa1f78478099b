# Written by hack/generate.py from the chart and its default values.
apiVersion: v1
kind: Namespace
metadata:
  labels:
    pod-security.kubernetes.io/enforce: restricted
  name: elasticllm-system
---
# Source: elasticllm/templates/networkpolicy.yaml
# Nothing calls the operator. It makes a policy of its own for each resource's workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: elasticllm-operator
  namespace: "elasticllm-system"
  labels:
    app.kubernetes.io/name: elasticllm
    app.kubernetes.io/instance: "elasticllm"
    app.kubernetes.io/component: operator
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: elasticllm
      app.kubernetes.io/instance: "elasticllm"
      app.kubernetes.io/component: operator
  policyTypes: [Ingress]

---
# Source: elasticllm/templates/deployment.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: elasticllm-operator
  namespace: "elasticllm-system"
  labels:
    app.kubernetes.io/name: elasticllm
    app.kubernetes.io/instance: "elasticllm"
    app.kubernetes.io/component: operator
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: elasticllm
      app.kubernetes.io/instance: "elasticllm"
      app.kubernetes.io/component: operator

---
# Source: elasticllm/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: elasticllm-operator
  namespace: "elasticllm-system"
  labels:
    app.kubernetes.io/name: elasticllm
    app.kubernetes.io/instance: "elasticllm"
    app.kubernetes.io/component: operator
---
# Source: elasticllm/templates/crd.yaml
# Written by hack/generate.py from the crd.py files of the operator.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: elasticllms.elasticllm.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: elasticllm.io
  scope: Namespaced
  names:
    kind: ElasticLLM
    plural: elasticllms
    shortNames:
    - ellm
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.workers
        statusReplicasPath: .status.scale.replicas
        labelSelectorPath: .status.scale.selector
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Status
      type: string
      jsonPath: .status.summary
    - name: Shape
      type: string
      jsonPath: .status.shape
    - name: Cache%
      type: integer
      jsonPath: .status.cacheUsagePercent
    - name: Model
      type: string
      jsonPath: .spec.model
    - name: Pool
      type: string
      jsonPath: .spec.pool
      priority: 1
    - name: URL
      type: string
      jsonPath: .status.url
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A language model behind an OpenAI API, whose workers change while it serves.
        type: object
        required:
        - spec
        properties:
          spec:
            description: What to serve, and within which limits.
            type: object
            required:
            - model
            properties:
              model:
                description: A Hugging Face Hub name, or a folder under /models (see modelVolume).
                type: string
                minLength: 1
              servedModelName:
                description: The model's name in the HTTP API, if not `model`.
                type: string
                minLength: 1
              pool:
                description: An ElasticPool in this namespace. The model then borrows the pool's devices,
                  and serves at the pool's address. It cannot be changed later.
                type: string
                minLength: 1
              priority:
                description: 'In a pool, the higher wins a device. Default: 0.'
                type: integer
                minimum: -2147483647
                maximum: 2147483647
              adapters:
                description: LoRA adapters, which need engine.enableLora. A change is no rollout.
                type: array
                maxItems: 1024
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - name
                items:
                  description: An adapter in PEFT's format.
                  type: object
                  required:
                  - name
                  - path
                  properties:
                    name:
                      description: The name that requests give as their model.
                      type: string
                      minLength: 1
                      pattern: ^[ -~]+$
                      maxLength: 256
                    path:
                      description: A Hugging Face Hub name, or a folder under /models.
                      type: string
                      minLength: 1
                      pattern: ^[ -~]+$
                      maxLength: 256
                    revision:
                      description: A branch, tag or commit on the hub.
                      type: string
                      minLength: 1
                      pattern: ^[ -~]+$
                      maxLength: 256
              generationConfig:
                description: 'Where sampling defaults come from: auto is the checkpoint, and vllm is nowhere.'
                type: string
                enum:
                - auto
                - vllm
              overrideGenerationConfig:
                description: 'Sampling defaults, such as {temperature: 0.6}.'
                type: object
                x-kubernetes-preserve-unknown-fields: true
              reasoningParser:
                description: How the model marks its reasoning, as for --reasoning-parser.
                type: string
                minLength: 1
              toolCallParser:
                description: How the model writes tool calls, as for --tool-call-parser.
                type: string
                minLength: 1
              modelVolume:
                description: A volume source, such as persistentVolumeClaim or hostPath, that workers
                  mount read-only at /models.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              cacheVolume:
                description: A volume source for hub downloads, if not an emptyDir.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              hubTokenSecret:
                description: The Hugging Face token, for a gated model.
                type: object
                required:
                - name
                properties:
                  name:
                    description: A Secret in the resource's namespace.
                    type: string
                    minLength: 1
                  key:
                    description: The key within it.
                    type: string
                    minLength: 1
                    default: token
              tlsSecretName:
                description: 'Turns on TLS for gRPC: a Secret with ca.crt, and with tls.crt and tls.key
                  for the DNS name elasticllm-worker. It cannot be changed later.'
                type: string
                minLength: 1
              tensorParallel:
                description: 'The width of each group: how many workers share one copy of the model.'
                type: object
                default: {}
                properties:
                  min:
                    description: The smallest width. A model that needs more workers gets them, up to
                      max.
                    type: integer
                    minimum: 1
                    maximum: 1024
                    default: 1
                  max:
                    description: The largest width, at most the model's shards. Unset, it is min.
                    type: integer
                    minimum: 1
                    maximum: 1024
                x-kubernetes-validations:
                - rule: '!has(self.max) || self.min <= self.max'
                  message: min must not be above max
              replicas:
                description: How many groups serve.
                type: object
                default: {}
                properties:
                  min:
                    description: The fewest groups. With 0, an idle model has no workers and a request
                      starts them.
                    type: integer
                    minimum: 0
                    maximum: 1024
                    default: 1
                  max:
                    description: The most groups. Unset, it is min, or 1 if that is 0.
                    type: integer
                    minimum: 1
                    maximum: 1024
                x-kubernetes-validations:
                - rule: '!has(self.max) || self.min <= self.max'
                  message: min must not be above max
              maxWorkers:
                description: A cap on all workers, spares and a rollout's included.
                type: integer
                minimum: 1
                maximum: 1024
              workers:
                description: A fixed total of workers in groups, of which the operator picks only the
                  shape. `kubectl scale` and an HPA set this.
                type: integer
                minimum: 0
                maximum: 1024
              spares:
                description: Started workers to keep ready, outside any group.
                type: integer
                minimum: 0
                maximum: 1024
                default: 0
              autoscaling:
                description: When the shape changes.
                type: object
                default:
                  enabled: true
                  policy: cost
                  widenAbove: 0.85
                  widenAfterSeconds: 2.0
                  narrowBelow: 0.5
                  narrowAfterSeconds: 30.0
                properties:
                  enabled:
                    description: Whether the shape follows the load.
                    type: boolean
                    default: true
                  policy:
                    description: cost weighs measured step and link times. thresholds sees only cache
                      usage.
                    type: string
                    default: cost
                    enum:
                    - cost
                    - thresholds
                  targetTtftSeconds:
                    description: The time to the first token that requests should be within.
                    type: number
                    minimum: 0.001
                    maximum: 600
                  targetTpotSeconds:
                    description: The same for a request's mean time between tokens.
                    type: number
                    minimum: 0.001
                    maximum: 600
                  targetShare:
                    description: 'The share of requests, from 0 to 1, that should meet both targets. Default:
                      0.99.'
                    type: number
                    minimum: 0
                    exclusiveMinimum: true
                    maximum: 1
                  widenAbove:
                    description: Grow when the cache usage, from 0 to 1, stays above this.
                    type: number
                    default: 0.85
                    minimum: 0
                    maximum: 1
                  widenAfterSeconds:
                    description: How long the usage must stay high.
                    type: number
                    default: 2.0
                    minimum: 0
                  narrowBelow:
                    description: Shrink when the usage of the smaller shape would stay below this.
                    type: number
                    default: 0.5
                    minimum: 0
                    maximum: 1
                  narrowAfterSeconds:
                    description: How long the usage must stay low.
                    type: number
                    default: 30.0
                    minimum: 0
                x-kubernetes-validations:
                - rule: self.narrowBelow < self.widenAbove
                  message: narrowBelow must be below widenAbove
                - rule: self.policy == 'cost' || !(has(self.targetTtftSeconds) || has(self.targetTpotSeconds))
                  message: only the cost policy has targets
              rolloutStrategy:
                description: 'When a rollout finds no room for a new group: Wait leaves the old one serving,
                  and ReplaceInPlace stops an old one first.'
                type: string
                enum:
                - Wait
                - ReplaceInPlace
                default: Wait
              scheduleTimeoutSeconds:
                description: After this long, a group that is only partly scheduled gives its GPUs back.
                type: number
                minimum: 1
                default: 300
              paused:
                description: Go on serving and reporting, but change nothing.
                type: boolean
                default: false
              engine:
                description: The engine's options. A change is a rollout.
                type: object
                default: {}
                properties:
                  revision:
                    description: A branch, tag or commit on the hub.
                    type: string
                    minLength: 1
                  tokenizer:
                    description: A hub name or folder, if not the model's own.
                    type: string
                    minLength: 1
                  downloadDir:
                    description: Where hub files are kept, if not in the hub's cache.
                    type: string
                    minLength: 1
                  loadFormat:
                    description: 'dummy makes random weights, and needs only config.json. Default: auto.'
                    type: string
                    enum:
                    - auto
                    - dummy
                  dtype:
                    description: 'The type of the weights and the cache. auto is the checkpoint''s on
                      a GPU, and float32 on a CPU. Default: auto.'
                    type: string
                    enum:
                    - auto
                    - float32
                    - float16
                    - bfloat16
                    - half
                    - float
                  quantization:
                    description: fp8 quantizes a checkpoint's matrices while they load. A quantized checkpoint
                      needs no option, and accepts the name of its own format.
                    type: string
                    minLength: 1
                  kvCacheDtype:
                    description: fp8 stores the cache in 8 bits, with the checkpoint's scales if it has
                      any. By default, and with auto, the cache has the type that dtype gives.
                    type: string
                    enum:
                    - auto
                    - fp8
                    - fp8_e4m3
                  device:
                    description: 'auto takes a GPU if there is one. Default: auto.'
                    type: string
                    enum:
                    - auto
                    - cpu
                    - cuda
                  numShards:
                    description: How many pieces the model is cut into, and so the largest width. By default
                      there is one for each KV head, and newer families have at least 8.
                    type: integer
                    minimum: 1
                    maximum: 2147483647
                  maxModelLen:
                    description: The most tokens in a request, prompt and output together. The model's
                      context.
                    type: integer
                    minimum: 1
                    maximum: 2147483647
                  workerMemory:
                    description: Each worker's budget for weights and KV cache, such as 640MiB.
                    type: string
                    pattern: ^([0-9]+(?:\.[0-9]+)?) ?(?:([kKMGT])(i?))?B?$
                  gpuMemoryUtilization:
                    description: 'The share of a GPU that a worker takes, unless worker_memory is set.
                      Default: 0.9.'
                    type: number
                    minimum: 0
                    exclusiveMinimum: true
                    maximum: 1
                  numGpuBlocksOverride:
                    description: An upper limit on a group's KV blocks, at every width.
                    type: integer
                    minimum: 1
                    maximum: 2147483647
                  swapSpace:
                    description: 'GiB of host memory, for a whole group, in which preempted requests keep
                      their KV. Default: 0.0.'
                    type: number
                    minimum: 0
                    maximum: 16384
                  maxNumSeqs:
                    description: The most requests in a step. 1024 on a GPU, 64 on a CPU.
                    type: integer
                    minimum: 1
                    maximum: 2147483647
                  maxNumBatchedTokens:
                    description: The most tokens in a step. 8192 on a GPU, 512 on a CPU.
                    type: integer
                    minimum: 1
                    maximum: 2147483647
                  enablePrefixCaching:
                    description: 'Reuse the KV of prompts that start alike. Default: true.'
                    type: boolean
                  enforceEager:
                    description: 'Use no CUDA graphs. Default: false.'
                    type: boolean
                  hfOverrides:
                    description: A JSON object of settings that replace config.json's.
                    type: string
                    minLength: 1
                  speculativeConfig:
                    description: 'Speculative decoding, as JSON: {"method": "ngram", "num_speculative_tokens":
                      4}.'
                    type: string
                    minLength: 1
                  enableLora:
                    description: Set memory aside for LoRA adapters, and serve them.
                    type: boolean
                  maxLoras:
                    description: With enable_lora, the most adapters in a step. 4 by default.
                    type: integer
                    minimum: 1
                    maximum: 256
                  maxLoraRank:
                    description: With enable_lora, an adapter's highest rank. 16 by default.
                    type: integer
                    minimum: 1
                    maximum: 512
                  useMac:
                    description: 'Use the memory of a memory-as-context checkpoint. Default: true.'
                    type: boolean
              worker:
                description: The worker pods.
                type: object
                default: {}
                properties:
                  gpusPerPod:
                    description: Workers in a pod, one for each GPU.
                    type: integer
                    minimum: 1
                    maximum: 1024
                    default: 1
                  gpuClaimTemplate:
                    description: A ResourceClaimTemplate in this namespace that asks for gpusPerPod GPUs.
                      Each pod then gets a claim from it, in place of nvidia.com/gpu.
                    type: string
                    minLength: 1
                  image:
                    description: The image, if not the one that the operator was installed with.
                    type: string
                    minLength: 1
                  resources:
                    description: For the whole pod. They replace the defaults one by one.
                    type: object
                    properties:
                      requests:
                        description: Amounts by resource name, to reserve.
                        type: object
                        additionalProperties:
                          anyOf:
                          - type: integer
                          - type: string
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                      limits:
                        description: Amounts by resource name, not to exceed.
                        type: object
                        additionalProperties:
                          anyOf:
                          - type: integer
                          - type: string
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                  podTemplate:
                    description: A pod template (metadata and spec) to merge into ours, whose container
                      is `worker`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
              gateway:
                description: The gateway pods.
                type: object
                default: {}
                properties:
                  replicas:
                    description: How many gateway pods run.
                    type: integer
                    minimum: 1
                    maximum: 1024
                    default: 2
                  apiKeySecret:
                    description: The API key that clients must send.
                    type: object
                    required:
                    - name
                    properties:
                      name:
                        description: A Secret in the resource's namespace.
                        type: string
                        minLength: 1
                      key:
                        description: The key within it.
                        type: string
                        minLength: 1
                        default: apiKey
                  extraArgs:
                    description: More flags for `elasticllm gateway`.
                    type: array
                    items:
                      type: string
                  image:
                    description: The image, if not the one that the operator was installed with.
                    type: string
                    minLength: 1
                  resources:
                    description: For the whole pod. They replace the defaults one by one.
                    type: object
                    properties:
                      requests:
                        description: Amounts by resource name, to reserve.
                        type: object
                        additionalProperties:
                          anyOf:
                          - type: integer
                          - type: string
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                      limits:
                        description: Amounts by resource name, not to exceed.
                        type: object
                        additionalProperties:
                          anyOf:
                          - type: integer
                          - type: string
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                  podTemplate:
                    description: A pod template (metadata and spec) to merge into ours, whose container
                      is `gateway`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-validations:
            - rule: '!has(self.maxWorkers) || self.maxWorkers >= self.tensorParallel.min * (self.replicas.min
                > 0 ? self.replicas.min : 1)'
              message: maxWorkers must be at least tensorParallel.min times replicas.min
            - rule: '!has(self.maxWorkers) || !has(self.workers) || self.workers <= self.maxWorkers'
              message: workers must not be above maxWorkers
            - rule: '!has(self.adapters) || size(self.adapters) == 0 || has(self.engine.enableLora) &&
                self.engine.enableLora'
              message: adapters need engine.enableLora
            - rule: 'has(self.tlsSecretName) ? has(oldSelf.tlsSecretName) && self.tlsSecretName == oldSelf.tlsSecretName
                : !has(oldSelf.tlsSecretName)'
              message: 'tlsSecretName cannot be changed: create another resource'
            - rule: 'has(self.pool) ? has(oldSelf.pool) && self.pool == oldSelf.pool : !has(oldSelf.pool)'
              message: 'pool cannot be changed: create another resource'
            - rule: '!has(self.pool) || !(self.spares > 0 || has(self.modelVolume) || has(self.cacheVolume)
                || has(self.hubTokenSecret) || has(self.tlsSecretName) || has(self.engine.workerMemory)
                || has(self.engine.gpuMemoryUtilization))'
              message: 'spares, the volumes, the secrets and the memory of a worker belong to the pool:
                set them on the ElasticPool'
          status:
            description: What is being served.
            type: object
            properties:
              observedGeneration:
                description: The generation that this describes.
                type: integer
              conditions:
                description: Ready, Progressing and Degraded.
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
                items:
                  description: A standard condition.
                  type: object
                  required:
                  - type
                  - status
                  properties:
                    type:
                      description: Ready, Progressing or Degraded.
                      type: string
                    status:
                      description: Whether it holds.
                      type: string
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                    reason:
                      description: The cause, as a key of the troubleshooting table.
                      type: string
                    message:
                      description: The cause in plain words.
                      type: string
                    observedGeneration:
                      description: The generation that this describes.
                      type: integer
                    lastTransitionTime:
                      description: When `status` last changed.
                      type: string
                      format: date-time
              summary:
                description: The reason of the condition that matters most now.
                type: string
              url:
                description: Where requests go, within the cluster.
                type: string
              state:
                description: 'For a member of a pool: serving, parked or cold.'
                type: string
              model:
                description: The model that the workers have loaded.
                type: string
              revision:
                description: Its hub commit, which later workers load too.
                type: string
              requestedRevision:
                description: The engine.revision that led to it. Empty if unset.
                type: string
              shape:
                description: The width of each group.
                type: array
                items:
                  type: integer
              groups:
                description: The groups that serve.
                type: array
                items:
                  description: A group.
                  type: object
                  properties:
                    name:
                      description: The group's name, which outlasts reshapes.
                      type: string
                    epoch:
                      description: The number of its layout.
                      type: integer
                    cacheTokens:
                      description: The size of its KV cache.
                      type: integer
                    allReduceMicroseconds:
                      description: Its link, as measured while it serves; else 0.
                      type: integer
                    workers:
                      description: The leader first.
                      type: array
                      items:
                        description: A worker.
                        type: object
                        properties:
                          pod:
                            description: The pod's name.
                            type: string
                          node:
                            description: The pod's node.
                            type: string
                          address:
                            description: HOST:PORT of its gRPC service.
                            type: string
                          device:
                            description: The model of its GPU, or cpu.
                            type: string
                          shards:
                            description: The shards that it holds.
                            type: array
                            items:
                              type: integer
              workers:
                description: Workers in groups.
                type: integer
              spares:
                description: Started workers in no group.
                type: integer
              cacheUsagePercent:
                description: The share of the KV cache that live requests hold.
                type: integer
              lastReshape:
                description: The latest reshape, merge or split.
                type: object
                properties:
                  fromShape:
                    description: The widths of the groups that took part.
                    type: array
                    items:
                      type: integer
                  toShape:
                    description: The widths of the groups that they became.
                    type: array
                    items:
                      type: integer
                  reason:
                    description: Why it was done.
                    type: string
                  pauseSeconds:
                    description: How long no token was made.
                    type: number
                  durationSeconds:
                    description: How long all of it took.
                    type: number
                  bytesMoved:
                    description: Weights and KV cache that changed workers.
                    type: integer
                  time:
                    description: When it ended.
                    type: string
                    format: date-time
              lastDecision:
                description: Why the shape last changed, or is about to.
                type: string
              selector:
                description: Selects the worker pods.
                type: string
              scale:
                description: What the scale subresource shows to an HPA.
                type: object
                properties:
                  replicas:
                    description: Workers in groups, and spares.
                    type: integer
                  selector:
                    description: Selects the worker pods that have a single worker.
                    type: string
---
# Source: elasticllm/templates/crd.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: elasticpools.elasticllm.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: elasticllm.io
  scope: Namespaced
  names:
    kind: ElasticPool
    plural: elasticpools
    shortNames:
    - epool
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Status
      type: string
      jsonPath: .status.summary
    - name: Devices
      type: integer
      jsonPath: .status.deviceCount
    - name: Serving
      type: integer
      jsonPath: .status.serving
    - name: Parked
      type: integer
      jsonPath: .status.parked
    - name: Cold
      type: integer
      jsonPath: .status.cold
    - name: URL
      type: string
      jsonPath: .status.url
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: Devices that many models share, behind one address. Its members are the ElasticLLM
          resources that name it. Deleting it ends their service, and leaves them in place.
        type: object
        properties:
          spec:
            description: The devices, and the pods around them.
            type: object
            default:
              devices:
                min: 1
              worker:
                gpusPerPod: 1
            properties:
              devices:
                description: How many devices the pool has.
                type: object
                default: {}
                properties:
                  min:
                    description: The fewest. With 0, an idle pool has no worker pods, and a request starts
                      one.
                    type: integer
                    minimum: 0
                    maximum: 1024
                    default: 1
                  max:
                    description: The most. Unset, it is min, or 1 if that is 0.
                    type: integer
                    minimum: 1
                    maximum: 1024
                x-kubernetes-validations:
                - rule: '!has(self.max) || self.min <= self.max'
                  message: min must not be above max
              device:
                description: The kind of device. auto is cuda.
                type: string
                enum:
                - auto
                - cuda
                - cpu
              deviceMemory:
                description: 'What the models on one device may use together, such as 40GiB. Default:
                  90% of a GPU, or 5Gi on a CPU.'
                x-kubernetes-int-or-string: true
                pattern: ^([0-9]+(?:\.[0-9]+)?) ?(?:([kKMGT])(i?))?B?$
              hostCache:
                description: 'Each worker pod''s memory for the weights of parked models. Default: 16Gi
                  for each GPU, or deviceMemory for each CPU device.'
                x-kubernetes-int-or-string: true
                pattern: ^0$|^([0-9]+(?:\.[0-9]+)?) ?(?:([kKMGT])(i?))?B?$
              spares:
                description: 'Started processes that stand ready on each device. Default: 1.'
                type: integer
                minimum: 0
                maximum: 1024
              releaseAfterSeconds:
                description: 'A device is given back once it was hardly needed for this long. Default:
                  300.'
                type: number
                minimum: 1
              modelVolume:
                description: A volume source, such as persistentVolumeClaim or hostPath, that workers
                  mount read-only at /models.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              cacheVolume:
                description: A volume source for hub downloads, if not an emptyDir.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              hubTokenSecret:
                description: The Hugging Face token, for a gated model.
                type: object
                required:
                - name
                properties:
                  name:
                    description: A Secret in the resource's namespace.
                    type: string
                    minLength: 1
                  key:
                    description: The key within it.
                    type: string
                    minLength: 1
                    default: token
              tlsSecretName:
                description: 'Turns on TLS for gRPC: a Secret with ca.crt, and with tls.crt and tls.key
                  for the DNS name elasticllm-worker. It cannot be changed later.'
                type: string
                minLength: 1
              worker:
                description: The worker pods.
                type: object
                default: {}
                properties:
                  gpusPerPod:
                    description: Workers in a pod, one for each GPU.
                    type: integer
                    minimum: 1
                    maximum: 1024
                    default: 1
                  gpuClaimTemplate:
                    description: A ResourceClaimTemplate in this namespace that asks for gpusPerPod GPUs.
                      Each pod then gets a claim from it, in place of nvidia.com/gpu.
                    type: string
                    minLength: 1
                  image:
                    description: The image, if not the one that the operator was installed with.
                    type: string
                    minLength: 1
                  resources:
                    description: For the whole pod. They replace the defaults one by one.
                    type: object
                    properties:
                      requests:
                        description: Amounts by resource name, to reserve.
                        type: object
                        additionalProperties:
                          anyOf:
                          - type: integer
                          - type: string
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                      limits:
                        description: Amounts by resource name, not to exceed.
                        type: object
                        additionalProperties:
                          anyOf:
                          - type: integer
                          - type: string
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                  podTemplate:
                    description: A pod template (metadata and spec) to merge into ours, whose container
                      is `worker`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
              gateway:
                description: The gateway pods.
                type: object
                default: {}
                properties:
                  replicas:
                    description: How many gateway pods run.
                    type: integer
                    minimum: 1
                    maximum: 1024
                    default: 2
                  apiKeySecret:
                    description: The API key that clients must send.
                    type: object
                    required:
                    - name
                    properties:
                      name:
                        description: A Secret in the resource's namespace.
                        type: string
                        minLength: 1
                      key:
                        description: The key within it.
                        type: string
                        minLength: 1
                        default: apiKey
                  extraArgs:
                    description: More flags for `elasticllm gateway`.
                    type: array
                    items:
                      type: string
                  image:
                    description: The image, if not the one that the operator was installed with.
                    type: string
                    minLength: 1
                  resources:
                    description: For the whole pod. They replace the defaults one by one.
                    type: object
                    properties:
                      requests:
                        description: Amounts by resource name, to reserve.
                        type: object
                        additionalProperties:
                          anyOf:
                          - type: integer
                          - type: string
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                      limits:
                        description: Amounts by resource name, not to exceed.
                        type: object
                        additionalProperties:
                          anyOf:
                          - type: integer
                          - type: string
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                  podTemplate:
                    description: A pod template (metadata and spec) to merge into ours, whose container
                      is `gateway`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-validations:
            - rule: 'self.worker.gpusPerPod <= (has(self.devices.max) ? self.devices.max : self.devices.min
                > 0 ? self.devices.min : 1)'
              message: worker.gpusPerPod must not be above devices.max
            - rule: 'has(self.tlsSecretName) ? has(oldSelf.tlsSecretName) && self.tlsSecretName == oldSelf.tlsSecretName
                : !has(oldSelf.tlsSecretName)'
              message: 'tlsSecretName cannot be changed: create another resource'
          status:
            description: Who holds which device.
            type: object
            properties:
              observedGeneration:
                description: The generation that this describes.
                type: integer
              conditions:
                description: Ready, Progressing and Degraded.
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
                items:
                  description: A standard condition.
                  type: object
                  required:
                  - type
                  - status
                  properties:
                    type:
                      description: Ready, Progressing or Degraded.
                      type: string
                    status:
                      description: Whether it holds.
                      type: string
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                    reason:
                      description: The cause, as a key of the troubleshooting table.
                      type: string
                    message:
                      description: The cause in plain words.
                      type: string
                    observedGeneration:
                      description: The generation that this describes.
                      type: integer
                    lastTransitionTime:
                      description: When `status` last changed.
                      type: string
                      format: date-time
              summary:
                description: The reason of the condition that matters most now.
                type: string
              url:
                description: Where requests go, within the cluster.
                type: string
              devices:
                description: The devices that are ready.
                type: array
                items:
                  description: A device.
                  type: object
                  properties:
                    name:
                      description: The pod's name, and the device's number within it.
                      type: string
                    node:
                      description: The pod's node.
                      type: string
                    models:
                      description: The served names of the members on it.
                      type: array
                      items:
                        type: string
              deviceCount:
                description: How many devices are ready.
                type: integer
              devicesWanted:
                description: How many devices the pool asks for.
                type: integer
              serving:
                description: Members that are on a device.
                type: integer
              parked:
                description: Members whose weights wait in host memory.
                type: integer
              cold:
                description: Members that would have to load.
                type: integer

---
# Source: elasticllm/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: elasticllm-system:elasticllm-operator
rules:
  - {apiGroups: [elasticllm.io], resources: [elasticllms, elasticpools], verbs: [get, list, watch]}
  - {apiGroups: [elasticllm.io], resources: [elasticllms/status, elasticpools/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, create]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get, create, patch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [""], resources: [services], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [get]}
---
# Source: elasticllm/templates/rbac.yaml
# To see a drain coming or a node fail, and to keep a group on one kind of GPU.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: elasticllm-system:elasticllm-operator:nodes
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
# Source: elasticllm/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: elasticllm-system:elasticllm-operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "elasticllm-system:elasticllm-operator"}
subjects:
  - kind: ServiceAccount
    name: elasticllm-operator
    namespace: "elasticllm-system"
---
# Source: elasticllm/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: elasticllm-system:elasticllm-operator:nodes
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "elasticllm-system:elasticllm-operator:nodes"}
subjects:
  - kind: ServiceAccount
    name: elasticllm-operator
    namespace: "elasticllm-system"

---
# Source: elasticllm/templates/rbac.yaml
# To elect a leader, and to wait for the end of an earlier release that elects none.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: elasticllm-system:elasticllm-operator:election
  namespace: "elasticllm-system"
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [elasticllm-operator]
    verbs: [get, update]
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
# Source: elasticllm/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: elasticllm-system:elasticllm-operator:election
  namespace: "elasticllm-system"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "elasticllm-system:elasticllm-operator:election"}
subjects:
  - kind: ServiceAccount
    name: elasticllm-operator
    namespace: "elasticllm-system"
---
# Source: elasticllm/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: elasticllm-operator
  namespace: "elasticllm-system"
  labels:
    app.kubernetes.io/name: elasticllm
    app.kubernetes.io/instance: "elasticllm"
    app.kubernetes.io/component: operator
spec:
  # One replica holds the Lease and acts. The others stand by.
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: elasticllm
      app.kubernetes.io/instance: "elasticllm"
      app.kubernetes.io/component: operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: elasticllm
        app.kubernetes.io/instance: "elasticllm"
        app.kubernetes.io/component: operator
        elasticllm.io/elects: "true"
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: elasticllm
              app.kubernetes.io/instance: "elasticllm"
              app.kubernetes.io/component: operator
          matchLabelKeys: [pod-template-hash]
      serviceAccountName: elasticllm-operator
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: localhost/elasticllm/operator:0.1.0
          args:
            - operator
            - --worker-image=localhost/elasticllm/worker:0.1.0
            - --gateway-image=localhost/elasticllm/operator:0.1.0
            - --own-namespace=elasticllm-system
            - --lease=elasticllm-operator
            - --health-host=$(POD_IP)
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
            limits:
              memory: 1Gi
            requests:
              cpu: 100m
              memory: 200Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
