"""How a simulated cluster behaves."""

from msgspec import Struct


class Conditions(Struct, frozen=True):
    """The defaults are a cluster on which nothing goes wrong. Times are in seconds."""

    # From asking for a pod until its worker joins, and by what share of that it varies.
    startup: float = 20.0
    startup_spread: float = 0.0
    threads: int = 1
    memory: int = 10**9
    bytes_per_second: float = 100e6
    heartbeat_interval: float = 0.5
    # A worker that has exited is started again by the kubelet after this long.
    restart_delay: float = 3.0
    # Whether pods have the preStop hook. Without it a worker stops as soon as its pod is deleted.
    hands_over: bool = True
    grace_period: float = 630.0
    # Whether workers are given their Deployment's name with `--name`, and whether RPC is open.
    named: bool = False
    rpc: bool = True
    # By how much the operator's own clock is ahead of the cluster's.
    clock_skew: float = 0.0
    max_surge: int = 1
    max_unavailable: int = 0
    # The most by which a pod's status, a pass and a write can each be late.
    watch_lag: float = 0.0
    queue_delay: float = 0.0
    write_delay: float = 0.0
    # The share of writes that fail. Half of those are made, and only their reply is lost.
    write_failures: float = 0.0
