"""A throw-away Kubernetes on loopback, for the demo and the tests. It needs no Docker and no root.

etcd, the API server and the controller manager are the real programs; only the node is a stand-in.
"""
