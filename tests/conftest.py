"""Each test process has one sandbox. Each test has a namespace, and an operator with the chart's permissions."""

import itertools
import os

import pytest
from hypothesis import settings

from dask_sandbox.control_plane import open_sandbox
from harness.program import Service
from harness.space import Space
from tests.support import chart
from tests.support.work import Gate

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Several control planes share the cores. One thread each, and fewer collections, save about a quarter of their CPU.
os.environ |= {"GOMAXPROCS": "1", "GOGC": "400", "GOMEMLIMIT": "900MiB"}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "call" and report.failed and "space" in item.funcargs:
        report.sections.append(("namespace", item.funcargs["space"].describe()))
        report.sections += [(log.name, log.read_text()[-5000:]) for log in item.funcargs["tmp_path"].glob("*.log")]
    return report


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def sandbox():
    with open_sandbox() as opened:
        yield opened


@pytest.fixture(scope="session")
def operator_token(sandbox):
    return chart.grant(sandbox, rbac={"tlsSecretNames": ["operator-tls"]})


@pytest.fixture
def space(sandbox, tmp_path):
    """The logs in `tmp_path` are shown when the test fails."""
    with Space(sandbox) as made:
        yield made


@pytest.fixture
def start_operator(space, operator_token, tmp_path):
    numbers = itertools.count()

    def start(*flags, token=operator_token, server="", home="default"):
        stem = tmp_path / f"operator-{next(numbers)}"
        kubeconfig = space.sandbox.write_kubeconfig(stem.with_suffix(".kubeconfig"), token, home, server)
        arguments = ("operator", f"--kubeconfig={kubeconfig}", f"--namespace={space.name}", *flags)
        service = space.enter_context(Service(stem.with_suffix(".log"), *arguments))
        service.kubeconfig = kubeconfig
        return service

    return start


@pytest.fixture
def operator(start_operator):
    service = start_operator()
    yield service
    assert "cannot" not in "".join(line for line in service.log.splitlines() if "is forbidden: User" in line)


@pytest.fixture
def gate(tmp_path):
    made = Gate(tmp_path)
    yield made
    made.open()
