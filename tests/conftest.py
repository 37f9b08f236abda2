"""Each test has a namespace of its own, `space`. What else it asks for decides which sandbox that is in:

- `shared_operator`: the sandbox in which one operator serves every namespace.
- `control_plane`: a sandbox of its own, whose API server it may stop.
- neither: the shared sandbox that has no operator. `operator` and `start_operator` run one for the test's namespace.
"""

import gc
import itertools
import os
from contextlib import ExitStack

import pytest
from hypothesis import settings

from harness import program, waiting
from harness.program import Service
from harness.space import Space
from tests.support import chart, forking
from tests.support.lean_sandbox import open_lean_sandbox
from tests.support.shared import SandboxHost, assert_no_refusal, shared_sandbox
from tests.support.work import Gate

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Several control planes share the cores. One thread each, and fewer collections, save about a quarter of their CPU.
os.environ |= {"GOMAXPROCS": "1", "GOGC": "400", "GOMEMLIMIT": "1500MiB"}
gc.set_threshold(50_000)
program.spawn_command = forking.spawn
# Most checks are requests to the API server, and each costs the two sides several milliseconds of CPU.
waiting.default_interval = 0.25

SHARED_OPERATOR = pytest.StashKey()


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # which only xdist's processes have
        run = ExitStack()
        config.add_cleanup(run.close)
        run.enter_context(forking.shared_servers())
        run.enter_context(SandboxHost())


def pytest_collection_finish():
    """Python's collector would otherwise walk every imported module again and again."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "call" and report.failed and "space" in item.funcargs:
        space = item.funcargs["space"]
        logs = {log.name: log.read_text() for log in item.funcargs["tmp_path"].glob("*.log")}
        if shared := item.stash.get(SHARED_OPERATOR, None):
            logs["the shared operator"] = shared.lines_about(space.name)
        report.sections.append(("namespace", space.describe()))
        report.sections += [(name, text[-5000:]) for name, text in logs.items()]
    return report


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def control_plane():
    with open_lean_sandbox() as opened:
        yield opened


@pytest.fixture
def sandbox(request):
    if "control_plane" in request.fixturenames:
        return request.getfixturevalue("control_plane")
    return shared_sandbox(with_operator="shared_operator" in request.fixturenames).sandbox


@pytest.fixture
def operator_token(request, sandbox):
    if "control_plane" in request.fixturenames:
        return chart.grant_operator(sandbox)
    return shared_sandbox(with_operator=False).operator_token


@pytest.fixture
def space(sandbox, tmp_path):
    """The logs in `tmp_path` are shown when the test fails."""
    with Space(sandbox) as made:
        yield made


@pytest.fixture
def shared_operator(request):
    """The test fails if this operator logs a traceback or an RBAC refusal meanwhile."""
    shared = request.node.stash[SHARED_OPERATOR] = shared_sandbox(with_operator=True).operator
    yield
    shared.check()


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
    """The test's own, for it to stop or to read the metrics of."""
    service = start_operator()
    yield service
    assert_no_refusal(service.log)


@pytest.fixture
def gate(tmp_path):
    made = Gate(tmp_path)
    yield made
    made.open()
