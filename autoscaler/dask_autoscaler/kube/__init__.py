"""Talking to Kubernetes: requests, watch caches, ownership, Events and the leader lease."""
