"""Text, routing and resume over any number of groups. `LLM` and the gateway are thin wrappers."""
