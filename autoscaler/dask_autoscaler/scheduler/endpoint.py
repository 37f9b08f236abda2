"""Where a scheduler listens."""

import ssl
from dataclasses import dataclass

CONNECT_TIMEOUT = 3.0


@dataclass(frozen=True)
class Endpoint:
    host: str
    rpc_port: int
    # None asks the scheduler for its HTTP port and prefix, which suits only a scheduler that we sit beside.
    http_port: int | None = None
    http_prefix: str = ""
    tls: ssl.SSLContext | None = None

    def authority(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"
