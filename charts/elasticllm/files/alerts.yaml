groups:
  - name: elasticllm
    rules:
      - alert: ElasticLLMRequestsHeld
        expr: sum by (namespace, service) (elasticllm:requests_held) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "Requests to {{ $labels.namespace }}/{{ $labels.service }} find no group."
      - alert: ElasticLLMRequestsFailing
        expr: >-
          sum by (namespace, service) (rate(elasticllm:answers_total{outcome=~"5.."}[5m]))
          / sum by (namespace, service) (rate(elasticllm:answers_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests to {{ $labels.namespace }}/{{ $labels.service }} fail."
      - alert: ElasticLLMCacheFull
        expr: max by (namespace, service) (vllm:kv_cache_usage_perc and elasticllm:groups) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The cache of {{ $labels.namespace }}/{{ $labels.service }} stays full."
