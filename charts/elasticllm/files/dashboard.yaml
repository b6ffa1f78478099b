# A Grafana dashboard. The chart turns it into JSON.
uid: elasticllm
title: ElasticLLM
schemaVersion: 39
time: {from: now-1h, to: now}
templating:
  list:
    - {name: datasource, type: datasource, query: prometheus}
    - name: namespace
      type: query
      datasource: &source {type: prometheus, uid: $datasource}
      query: label_values(elasticllm:groups, namespace)
      refresh: 2
    - name: service
      type: query
      datasource: *source
      query: label_values(elasticllm:groups{namespace="$namespace"}, service)
      refresh: 2
panels:
  - title: Workers per group, and groups
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 0, w: 12, h: 8}
    fieldConfig: {defaults: {unit: none, min: 0}}
    targets:
      - refId: A
        legendFormat: widest group
        expr: max(elasticllm:tensor_parallel_size{namespace="$namespace", service="$service"})
      - refId: B
        legendFormat: groups
        expr: max(elasticllm:groups{namespace="$namespace", service="$service"})
  - title: KV cache usage
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 0, w: 12, h: 8}
    fieldConfig: {defaults: {unit: percentunit, min: 0}}
    targets:
      - refId: A
        legendFormat: usage
        expr: max(vllm:kv_cache_usage_perc{namespace="$namespace", service="$service"})
  - title: Requests
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 8, w: 12, h: 8}
    fieldConfig: {defaults: {unit: none, min: 0}}
    targets:
      - refId: A
        legendFormat: running
        expr: max(vllm:num_requests_running{namespace="$namespace", service="$service"})
      - refId: B
        legendFormat: waiting
        expr: max(vllm:num_requests_waiting{namespace="$namespace", service="$service"})
      - refId: C
        legendFormat: held
        expr: sum(elasticllm:requests_held{namespace="$namespace", service="$service"})
  - title: Output tokens a second
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 8, w: 12, h: 8}
    fieldConfig: {defaults: {unit: none, min: 0}}
    targets:
      - refId: A
        legendFormat: tokens
        expr: sum(rate(vllm:generation_tokens_total{namespace="$namespace", service="$service"}[5m]))
  - title: Time to first token
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 16, w: 12, h: 8}
    fieldConfig: {defaults: {unit: s, min: 0}}
    targets:
      - refId: A
        legendFormat: p95
        expr: histogram_quantile(0.95, sum by (le) (rate(vllm:time_to_first_token_seconds_bucket{namespace="$namespace", service="$service"}[5m])))
  - title: Time paused by reshapes, in 5 minutes
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 16, w: 12, h: 8}
    fieldConfig: {defaults: {unit: s, min: 0}}
    targets:
      - refId: A
        legendFormat: pause
        expr: max(increase(elasticllm:reshape_pause_seconds_sum{namespace="$namespace", service="$service"}[5m]))
