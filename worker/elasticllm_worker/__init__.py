"""The worker: token ids in, token ids out, and shards that move between processes."""
