"""`tt-stack.yaml` and its lock."""
