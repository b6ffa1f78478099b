"""Finding a checkpoint, and reading one shard of it."""
