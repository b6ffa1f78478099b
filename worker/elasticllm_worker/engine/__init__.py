"""Running steps: the leader schedules and samples, and every member computes its shards."""
