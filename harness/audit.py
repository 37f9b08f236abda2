"""A sandbox whose API server logs each request, so that tests and benchmarks can count an operator's."""

from functools import partial
from pathlib import Path

from dask_sandbox.control_plane import Sandbox, open_sandbox

_LOG = "audit.log"
AUDIT_FLAGS = {
    "audit-policy-file": Path(__file__).resolve().with_name("audit_policy.yaml"),
    "audit-log-path": _LOG,
    "audit-log-maxsize": 10_000,  # MB. Readers keep an offset into the file, so it must not be rotated
}

open_audited_sandbox = partial(open_sandbox, api_server_flags=AUDIT_FLAGS)


def audit_log(sandbox: Sandbox) -> Path:
    return sandbox.directory / _LOG
