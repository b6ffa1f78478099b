"""A reshape: the leader drives it, and each worker in it holds a lease."""
