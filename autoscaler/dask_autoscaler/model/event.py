"""What is told to users as a Kubernetes Event."""

from msgspec import Struct


class Event(Struct, frozen=True):
    """`reason` is one stable word for programs, and `message` is for people."""

    reason: str
    message: str
    warning: bool = False
