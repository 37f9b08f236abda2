"""Credentials are chosen and read as kubectl does it."""

import base64
import json
import os
import tempfile
from contextlib import suppress

import anyio
import pytest
import trustme
import yaml

from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.credentials import Login
from dask_autoscaler.kube.kubeconfig import Source
from dask_autoscaler.kube.portforward import shares_network_with
from dask_autoscaler.runtime.errors import SetupError
from dask_sandbox.binaries import ensure_kubernetes

pytestmark = pytest.mark.anyio


@pytest.fixture(params=[False, True], ids=["asyncio", "uvloop"])
def anyio_backend(request):
    """Plugins and proxies go through the event loop, and the operator's is not that of the other commands."""
    return "asyncio", {"use_uvloop": request.param}


def write(path, current="a", **contexts):
    """Each context is (cluster, user), and they have its name."""
    config = {"current-context": current, "preferences": None, "clusters": [], "users": [], "contexts": []}
    for name, (cluster, user) in contexts.items():
        for kind, entry in {"cluster": cluster, "user": user, "context": {"cluster": name, "user": name}}.items():
            config[f"{kind}s"].append({"name": name, kind: entry})
    path.write_text(yaml.safe_dump(config))
    return path


def place(name, token=None):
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
    path = write(tmp_path / "config", a=place("a"), b=place("b"))
    login = Login(Source(path))
    assert await identity(login) == ("https://a.invalid", "Bearer a")
    write(path, "b", a=place("a", "renewed"), b=place("b"))
    assert await identity(login) == ("https://a.invalid", "Bearer renewed")
    write(path, a=place("elsewhere"))
    assert await identity(login) == ("https://a.invalid", "Bearer renewed")


async def test_a_context_can_be_chosen(tmp_path):
    path = write(tmp_path / "config", a=place("a"), b=place("b"))
    assert await identity(Login(Source(path, "b"))) == ("https://b.invalid", "Bearer b")
    with pytest.raises(SetupError, match="no context 'c': it has a, b"):
        await Login(Source(path, "c")).read()


async def test_an_entry_with_no_name_is_not_offered_as_a_choice(tmp_path):
    path = write(tmp_path / "config", a=place("a"))
    path.write_text(path.read_text().replace("name: a", "name:", 1))
    with pytest.raises(SetupError, match="no cluster 'a': it has none"):
        await Login(Source(path)).read()


async def test_of_several_files_we_choose_what_kubectl_does(tmp_path, monkeypatch):
    files = [
        tmp_path / "absent",
        write(tmp_path / "first", "", b=place("first")),
        write(tmp_path / "second", "b", a=place("a"), b=place("second")),
        write(tmp_path / "third", "a"),
    ]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(["", *map(str, files)]))
    viewed = await anyio.run_process([ensure_kubernetes() / "kubectl", "config", "view", "--minify", "--raw", "-ojson"])
    chosen = json.loads(viewed.stdout)
    theirs = chosen["clusters"][0]["cluster"]["server"], f"Bearer {chosen['users'][0]['user']['token']}"
    assert await identity(Login(Source())) == theirs == ("https://first.invalid", "Bearer first")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_file_that_windows_saved_reads_the_same(tmp_path, encoding):
    path = write(tmp_path / "config", a=place("a"))
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert await identity(Login(Source(path))) == ("https://a.invalid", "Bearer a")


async def test_a_token_file_an_exec_plugin_and_impersonation_reach_a_real_server(sandbox, tmp_path):
    (tmp_path / "token").write_text(f"{sandbox.token}\n")
    script = """printf '{"status": {"token": "%s"}, "request": %s}' "$TOKEN" "$KUBERNETES_EXEC_INFO" """
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script]}
    users = {
        "admin": [{"tokenFile": "token"}, {"exec": plugin | {"env": [{"name": "TOKEN", "value": sandbox.token}]}}],
        "visitor": [{"token": sandbox.token, "as": "visitor"}],
    }
    for name, entries in users.items():
        for user in entries:
            assert await who_am_i(write(tmp_path / "config", a=(of_sandbox(sandbox), user))) == name


async def test_requests_go_through_a_socks_proxy(sandbox, tmp_path):
    asked = []

    async def relay(source, sink):
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for chunk in source:
                await sink.send(chunk)

    async def serve(near):
        await near.receive()
        await near.send(b"\x05\x00")
        asked.append(int.from_bytes((await near.receive())[-2:]))
        async with near, await anyio.connect_tcp("127.0.0.1", asked[-1]) as far, anyio.create_task_group() as both:
            await near.send(b"\x05\x00\x00\x01" + bytes(6))
            both.start_soon(relay, far, near)
            await relay(near, far)

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, serve)
        proxy = {"proxy-url": f"socks5://127.0.0.1:{listener.extra(anyio.abc.SocketAttribute.local_port)}"}
        path = write(tmp_path / "config", a=(of_sandbox(sandbox, **proxy), {"token": sandbox.token}))
        assert await who_am_i(path) == "admin"
        tasks.cancel_scope.cancel()
    assert asked == [int(sandbox.server.rpartition(":")[2])]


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
    assert (await Login(Source(write(tmp_path / "config", a=place("a")))).read()).proxy == proxy


async def test_a_client_key_needs_neither_a_file_nor_memfd(tmp_path, monkeypatch):
    issued, scratch = trustme.CA().issue_cert("me"), tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.delattr(os, "memfd_create", raising=False)
    pems = {"certificate": issued.cert_chain_pems[0], "key": issued.private_key_pem}
    user = {f"client-{part}-data": base64.b64encode(pem.bytes()).decode() for part, pem in pems.items()}
    await Login(Source(write(tmp_path / "config", a=(place("a")[0], user)))).read()
    assert list(scratch.iterdir()) == []
    user["client-key-data"] = base64.b64encode(trustme.CA().private_key_pem.bytes()).decode()
    with pytest.raises(SetupError, match="are not a pair"):
        await Login(Source(write(tmp_path / "config", a=(place("a")[0], user)))).read()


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
        ({}, {"auth-provider": {"name": "gcp"}}, "an exec plugin"),
        ({"proxy-url": "ftp://proxy.invalid"}, {}, "proxy-url must begin"),
        ({"certificate-authority-data": "bm9uc2Vuc2U="}, {}, "cannot be used"),
        ({"server": ["a"]}, {}, r"cluster 'a' .* `\$.server`"),
    ],
)
async def test_what_cannot_work_names_its_cause(tmp_path, cluster, user, cause):
    with pytest.raises(SetupError, match=cause):
        await Login(Source(write(tmp_path / "config", a=(place("a")[0] | cluster, user)))).read()


def test_a_home_network_with_the_pods_addresses_is_not_the_pod_network(monkeypatch):
    monkeypatch.setattr("dask_autoscaler.kube.portforward._own_address_towards", lambda _: "192.168.1.20")
    assert not shares_network_with("192.168.7.3", node_ip="192.168.0.9")
    assert shares_network_with("192.168.7.3", node_ip="192.168.1.20")
