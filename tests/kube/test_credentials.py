"""Credentials are chosen and read as kubectl does it."""

import base64
import json
import os
import sys
import tempfile
from contextlib import contextmanager

import anyio
import pytest
import trustme

from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.credentials import Login
from dask_autoscaler.kube.kubeconfig import Source
from dask_autoscaler.kube.portforward import shares_network_with
from dask_autoscaler.runtime.service import SetupError
from dask_sandbox.binaries import ensure_kubernetes
from tests.kube.kubeconfigs import socks_proxy, write

pytestmark = pytest.mark.anyio


# Plugins and proxies go through the event loop, and the operator's is not that of the other commands.
on_both_loops = pytest.mark.parametrize(
    "anyio_backend", [("asyncio", {}), ("asyncio", {"use_uvloop": True})], ids=["asyncio", "uvloop"]
)


@pytest.fixture(autouse=True)
def no_system_authorities(monkeypatch):
    """Parsing them would take most of these tests' time."""
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)


def context(name, token=None):
    return {"server": f"https://{name}.invalid"}, {"token": token or name}


async def identity(login):
    credentials = await login.read()
    return credentials.server, dict(credentials.headers).get("Authorization")


def of_sandbox(sandbox, **cluster):
    return {"server": sandbox.server, "certificate-authority": str(sandbox.authority), **cluster}


async def who_am_i(path):
    async with Api.connect(Source(path)) as api:
        reply = await api.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
    return json.loads(reply)["status"]["userInfo"]["username"]


async def test_the_context_and_the_server_stay_and_only_their_own_token_is_renewed(tmp_path):
    path = write(tmp_path / "config", a=context("a"), b=context("b"))
    login = Login(Source(path))
    assert await identity(login) == ("https://a.invalid", "Bearer a")
    write(path, "b", a=context("a", "renewed"), b=context("b"))
    assert await identity(login) == ("https://a.invalid", "Bearer renewed")
    write(path, a=context("elsewhere"))
    assert await identity(login) == ("https://a.invalid", "Bearer renewed")


async def test_a_context_can_be_chosen(tmp_path):
    path = write(tmp_path / "config", a=context("a"), b=context("b"))
    assert await identity(Login(Source(path, "b"))) == ("https://b.invalid", "Bearer b")
    with pytest.raises(SetupError, match="no context 'c': it has a, b"):
        await Login(Source(path, "c")).read()


async def test_an_entry_with_no_name_is_not_offered_as_a_choice(tmp_path):
    path = write(tmp_path / "config", a=context("a"))
    path.write_text(path.read_text().replace("name: a", "name:", 1))
    with pytest.raises(SetupError, match="no cluster 'a': it has none"):
        await Login(Source(path)).read()


async def test_of_several_files_we_choose_what_kubectl_does(tmp_path, monkeypatch):
    files = [
        tmp_path / "absent",
        write(tmp_path / "first", "", b=context("first")),
        write(tmp_path / "second", "b", a=context("a"), b=context("second")),
        write(tmp_path / "third", "a"),
    ]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(["", *map(str, files)]))
    viewed = await anyio.run_process([ensure_kubernetes() / "kubectl", "config", "view", "--minify", "--raw", "-ojson"])
    chosen = json.loads(viewed.stdout)
    theirs = chosen["clusters"][0]["cluster"]["server"], f"Bearer {chosen['users'][0]['user']['token']}"
    assert await identity(Login(Source())) == theirs == ("https://first.invalid", "Bearer first")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_file_that_windows_saved_reads_the_same(tmp_path, encoding):
    path = write(tmp_path / "config", a=context("a"))
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert await identity(Login(Source(path))) == ("https://a.invalid", "Bearer a")


@on_both_loops
async def test_a_token_file_an_exec_plugin_and_impersonation_reach_a_real_server(sandbox, tmp_path):
    (tmp_path / "token").write_text(f"{sandbox.token}\n")
    script = """printf '{"status": {"token": "%s"}, "request": %s}' "$TOKEN" "$KUBERNETES_EXEC_INFO" """
    printing = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script]}
    users = {
        "admin": [{"tokenFile": "token"}, {"exec": printing | {"env": [{"name": "TOKEN", "value": sandbox.token}]}}],
        "visitor": [{"token": sandbox.token, "as": "visitor"}],
    }
    for name, entries in users.items():
        for user in entries:
            assert await who_am_i(write(tmp_path / "config", a=(of_sandbox(sandbox), user))) == name


@on_both_loops
async def test_requests_go_through_a_socks_proxy(sandbox, tmp_path):
    async with socks_proxy() as proxy:
        cluster = of_sandbox(sandbox, **{"proxy-url": proxy.url})
        assert await who_am_i(write(tmp_path / "config", a=(cluster, {"token": sandbox.token}))) == "admin"
    assert proxy.ports == [int(sandbox.server.rpartition(":")[2])]


@pytest.mark.parametrize(
    ("variables", "proxy"),
    [
        ({"HTTPS_PROXY": "proxy.invalid:3128"}, "http://proxy.invalid:3128"),
        ({"ALL_PROXY": "socks5://proxy.invalid:1080", "NO_PROXY": "b.invalid"}, "socks5://proxy.invalid:1080"),
        ({"HTTPS_PROXY": "http://proxy.invalid", "NO_PROXY": "localhost, .invalid"}, None),
        ({"HTTP_PROXY": "http://proxy.invalid"}, None),
    ],
)
async def test_the_environment_names_the_proxy_where_the_kubeconfig_does_not(variables, proxy, tmp_path, monkeypatch):
    others = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    monkeypatch.setattr(os, "environ", others | variables)
    assert (await Login(Source(write(tmp_path / "config", a=context("a")))).read()).proxy == proxy


@pytest.mark.parametrize(
    ("host", "no_proxy", "proxied"),
    [
        ("10.1.2.3", "example.invalid, 10.0.0.0/8", False),
        ("11.1.2.3", "10.0.0.0/8,fd00::/8,not/a/range", True),
        ("[fd00::1]", "10.0.0.0/8,fd00::/8", False),
        ("a.invalid", "10.0.0.0/8", True),
        ("a.invalid", "a.invalid:6443", False),
        ("127.0.0.2", "", False),
        ("[::1]", "", False),
        ("localhost", "", False),
    ],
)
async def test_loopback_and_the_ranges_in_no_proxy_bypass_the_proxy(host, no_proxy, proxied, tmp_path, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://proxy.invalid")
    monkeypatch.setenv("no_proxy", no_proxy)
    path = write(tmp_path / "config", a=({"server": f"https://{host}:6443"}, {}))
    assert bool((await Login(Source(path)).read()).proxy) == proxied


def plugin(script, **fields):
    return {
        "exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script], **fields}
    }


PRINT_TOKEN = """echo '{"status": {"token": "issued"}}'"""


async def test_a_plugin_that_asks_is_told_about_the_cluster(tmp_path):
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "us"}}
    (tmp_path / "ca.crt").write_bytes(authority := trustme.CA().cert_pem.bytes())
    cluster = {"server": "https://a.invalid", "certificate-authority": "ca.crt", "extensions": [extension]}
    user = plugin(f"printenv KUBERNETES_EXEC_INFO > {tmp_path}/told; {PRINT_TOKEN}", provideClusterInfo=True)
    await Login(Source(write(tmp_path / "config", a=(cluster, user)))).read()
    assert json.loads((tmp_path / "told").read_text())["spec"]["cluster"] == {
        "server": "https://a.invalid",
        "certificate-authority-data": base64.b64encode(authority).decode(),
        "config": {"audience": "us"},
    }


@on_both_loops
async def test_a_plugin_can_prompt_on_the_terminal(tmp_path):
    user = plugin(f'echo "Your code?" >&2; read code; [ "$code" = 42 ] && {PRINT_TOKEN}', interactiveMode="Always")
    path = write(tmp_path / "config", a=(context("a")[0], user))
    with pytest.raises(SetupError, match="needs a terminal"):
        await Login(Source(path)).read()
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"42\n")
    with standard_streams_on(terminal):
        assert await identity(Login(Source(path))) == ("https://a.invalid", "Bearer issued")
    os.set_blocking(keyboard, False)
    assert b"Your code?" in os.read(keyboard, 1000)
    os.close(keyboard)
    os.close(terminal)


@contextmanager
def standard_streams_on(terminal):
    saved = {stream: os.dup(stream) for stream in (0, 2)}
    try:
        for stream in saved:
            os.dup2(terminal, stream)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "stdin", sys.__stdin__)
            yield
    finally:
        for stream, copy in saved.items():
            os.dup2(copy, stream)
            os.close(copy)


async def test_a_client_key_is_left_in_no_temporary_file(tmp_path, monkeypatch):
    issued, scratch = trustme.CA().issue_cert("me"), tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    pems = {"certificate": issued.cert_chain_pems[0], "key": issued.private_key_pem}
    user = {f"client-{part}-data": base64.b64encode(pem.bytes()).decode() for part, pem in pems.items()}
    await Login(Source(write(tmp_path / "config", a=(context("a")[0], user)))).read()
    assert list(scratch.iterdir()) == []
    user["client-key-data"] = base64.b64encode(trustme.CA().private_key_pem.bytes()).decode()
    with pytest.raises(SetupError, match="are not a pair"):
        await Login(Source(write(tmp_path / "config", a=(context("a")[0], user)))).read()
    user["client-certificate-data"] = "not base64"
    with pytest.raises(SetupError, match="client-certificate-data is not base64"):
        await Login(Source(write(tmp_path / "config", a=(context("a")[0], user)))).read()
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize(
    ("cluster", "user", "cause"),
    [
        ({}, {"tokenFile": "absent"}, "No such file.*absent"),
        ({}, {"token": "two\nlines"}, "a line break"),
        (
            {},
            {"exec": {"apiVersion": "v1", "command": "no-such-plugin", "installHint": "Get it\nthere"}},
            "Get it there",
        ),
        (
            {},
            {"exec": {"apiVersion": "v1", "command": "sh", "args": ["-c", "echo log in >&2; exit 3"]}},
            "code 3: log in",
        ),
        ({}, {"exec": {"apiVersion": "v1", "command": "true"}}, "did not print an ExecCredential"),
        ({}, plugin("echo '{\"status\": {}}'"), "a token"),
        ({}, plugin('echo \'{"status": {"token": 1}}\''), "a token"),
        ({}, plugin('echo \'{"status": {"token": ""}}\''), "a token"),
        ({}, {"client-certificate": "absent.crt", "client-key": "absent.key"}, "No such file.*absent"),
        ({"certificate-authority": "absent.crt"}, {}, "No such file.*absent.crt"),
        ({}, {"username": "me", "password": "secret"}, "username"),
        ({}, {"auth-provider": {"name": "gcp"}}, "an exec plugin"),
        ({"proxy-url": "ftp://proxy.invalid"}, {}, "proxy-url must begin"),
        ({"certificate-authority-data": "bm9uc2Vuc2U="}, {}, "cannot be used"),
        ({"server": ["a"]}, {}, r"cluster 'a' .* `\$.server`"),
    ],
)
@on_both_loops
async def test_what_cannot_work_names_its_cause(tmp_path, cluster, user, cause):
    with pytest.raises(SetupError, match=cause):
        await Login(Source(write(tmp_path / "config", a=(context("a")[0] | cluster, user)))).read()


def test_a_home_network_with_the_pods_addresses_is_not_the_pod_network(monkeypatch):
    monkeypatch.setattr("dask_autoscaler.kube.portforward._own_address_towards", lambda _: "192.168.1.20")
    assert not shares_network_with("192.168.7.3", node_ip="192.168.0.9")
    assert shares_network_with("192.168.7.3", node_ip="192.168.1.20")
