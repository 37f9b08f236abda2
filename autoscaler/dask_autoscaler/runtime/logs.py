"""Log lines, as text or JSON. A message stays on one line whatever it quotes."""

import json
import logging
from datetime import UTC, datetime

from dask_autoscaler.model.text import plain

FORMATS = ("text", "json")
LEVELS = ("debug", "info", "warning", "error")


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = plain(record.getMessage(), 4000)
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            entry = {"time": time, "level": record.levelname.lower(), "logger": record.name, "message": message}
            return json.dumps(entry | ({"exception": trace} if trace else {}))
        return "\n    ".join([f"{time} {record.levelname:7} {message}", *map(plain, trace.splitlines())])


def configure_logging(log_format: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=log_format == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("dask_autoscaler", "dask_operator"):
        logging.getLogger(package).setLevel(level.upper())
