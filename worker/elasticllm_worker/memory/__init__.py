"""Reserved address space, backed with pages only where shards are held."""
