"""Moving shards between processes: their weights, or some slots of their KV cache."""
