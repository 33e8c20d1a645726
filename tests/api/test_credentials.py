"""Ways of logging in, against the real API server."""

import asyncio
import base64
import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import aiohttp
import pytest
import uvloop
import yaml
from kubernetes_asyncio.client import ApiClient, CoreV1Api

from cache.auth import exec_plugin
from cache.client import Client
from cache.credentials import Credentials, CredentialsError, Source
from cache.errors import ApiError
from controller.sandbox.control_plane import ControlPlane, control_plane, write_kubeconfig
from tests.support.waiting import background, eventually
from tests.support.world import run_program

PLUGIN = """
import json, sys
print(json.dumps({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential",
                  "status": {"token": open(sys.argv[1]).read()}}))
"""


V1 = "client.authentication.k8s.io/v1"


async def who_am_i(client):
    return (await user_info(client))["username"]


async def user_info(client):
    review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
    reply = await client.request(
        "POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", review
    )
    return json.loads(reply)["status"]["userInfo"]


@asynccontextmanager
async def logged_in(path):
    async with Client(await Credentials.load(Source(str(path))), "test") as client:
        yield client


async def identity(path):
    async with logged_in(path) as client:
        return await who_am_i(client)


def encoded(path):
    return base64.b64encode(path.read_bytes()).decode()


@pytest.fixture
def kubeconfig(plane, tmp_path):
    """Writes a kubeconfig for a user, with changes to the cluster."""

    def write(user, cluster=None):
        usual = {"server": plane.api.url, "certificate-authority": str(plane.certificate)}
        write_kubeconfig(tmp_path / "config", usual | (cluster or {}), user)
        return tmp_path / "config"

    return write


@pytest.fixture
def plugin(tmp_path):
    """Writes a shell script beside the kubeconfig, and returns the user that runs it."""

    def write(script="", status=None, **fields):
        if status is not None:
            reply = {"apiVersion": V1, "kind": "ExecCredential", "status": status}
            (tmp_path / "reply").write_text(json.dumps(reply))
            script += "\ncat reply"
        (tmp_path / "plugin").write_text(f"#!/bin/sh\ncd '{tmp_path}'\n{script}\n")
        (tmp_path / "plugin").chmod(0o700)
        return {"exec": {"apiVersion": V1, "command": "./plugin", **fields}}

    return write


@pytest.mark.parametrize("way", ["service account", "token file", "exec plugin"])
async def test_a_refused_token_is_read_again(plane, tmp_path, monkeypatch, way):
    token, kubeconfig = tmp_path / "token", tmp_path / "config"
    token.write_text("expired")
    source = Source(str(kubeconfig))
    if way == "service account":
        (tmp_path / "ca.crt").write_bytes(plane.certificate.read_bytes())
        (tmp_path / "namespace").write_text("models\n")
        monkeypatch.delenv("KUBECONFIG")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(plane.api.port))
        source = Source(service_account=tmp_path)
        assert source.pod_namespace() == "models"
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable}
    plugin["args"] = ["-c", PLUGIN, str(token)]
    cluster = {"server": plane.api.url, "certificate-authority": str(plane.certificate)}
    write_kubeconfig(
        kubeconfig, cluster, {"exec": plugin} if "exec" in way else {"tokenFile": "token"}
    )
    written = kubeconfig.read_bytes()

    async with Client(await Credentials.load(source), "test") as client:
        with pytest.raises(ApiError) as refusal:
            await who_am_i(client)
        assert refusal.value.status == 401
        token.write_text(plane.tokens["admin"])
        assert await who_am_i(client) == "admin"
    assert kubeconfig.read_bytes() == written


async def test_context_and_user_flags_choose_and_a_later_use_context_cannot_move_us(
    plane, tmp_path
):
    config = yaml.safe_load(plane.api.kubeconfig().read_text())
    config["users"].append({"name": "other", "user": {"token": plane.tokens["populator-b"]}})
    context = {"cluster": "sandbox", "user": "other", "namespace": "theirs"}
    config["contexts"].append({"name": "other", "context": context})
    path = tmp_path / "config"
    path.write_text(json.dumps(config))
    for choice, namespace in (({"context": "other"}, "theirs"), ({"user": "other"}, "default")):
        credentials = await Credentials.load(Source(str(path), **choice))
        async with Client(credentials, "test") as client:
            assert (await who_am_i(client), credentials.context_namespace) == (
                "populator-b",
                namespace,
            )

    credentials = await Credentials.load(Source(str(path)))
    path.write_text(json.dumps(config | {"current-context": "other"}))
    await credentials.refresh(credentials.generation)
    async with Client(credentials, "test") as client:
        assert await who_am_i(client) == "admin"


@pytest.mark.parametrize(
    "text",
    [
        "users:\n- user: {token: s3cret\n",
        "s3cret",
        "",
        "current-context: c\ncontexts: [{name: c, context: {cluster: k, user: u}}]\n"
        "clusters: [{name: k, cluster: {server: 'https://127.0.0.1:1'}}]\n"
        "users: [{name: u, token: s3cret}]",
    ],
)
async def test_a_broken_kubeconfig_is_named_without_quoting_it(tmp_path, text):
    (tmp_path / "config").write_text(text)
    with pytest.raises(CredentialsError, match="cannot use kubeconfig") as error:
        await Credentials.load(Source(str(tmp_path / "config")))
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize("proxy", ["user:s3cret@127.0.0.1:1", "http://user:s3cret/x@127.0.0.1:1"])
async def test_a_proxys_password_is_never_quoted(tmp_path, proxy):
    write_kubeconfig(tmp_path / "config", {"server": "https://127.0.0.1:1", "proxy-url": proxy}, {})
    async with Client(await Credentials.load(Source(str(tmp_path / "config"))), "test") as client:
        with pytest.raises(ApiError, match="no reply") as error:
            await client.request("GET", "/")
    assert "s3cret" not in error.value.message


async def test_impersonation_gives_the_visitors_identity_and_only_its_rights(plane, kubeconfig):
    extra = {"acme.test/team 100%": ["a", "b"]}
    visitor = {"as": "visitor", "as-uid": "7", "as-groups": ["x", "y"], "as-user-extra": extra}
    async with logged_in(kubeconfig({"token": plane.tokens["admin"], **visitor})) as client:
        assert await user_info(client) == {
            "username": "visitor",
            "uid": "7",
            "groups": ["x", "y", "system:authenticated"],
            "extra": extra,
        }
        with pytest.raises(ApiError, match='"visitor" cannot watch'):
            async with client.stream("/api/v1/pods", {"watch": "true"}, 10):
                pass


async def test_embedded_certificates_outlive_the_temporary_folder(
    plane, kubeconfig, tmp_path, monkeypatch
):
    temporary, token = tmp_path / "tmp", tmp_path / "token"
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    token.write_text("expired")
    embedded = {"certificate-authority-data": encoded(plane.certificate)}
    path = kubeconfig({"tokenFile": "token"}, embedded | {"certificate-authority": None})
    async with logged_in(path) as client:
        shutil.rmtree(temporary)
        token.write_text(plane.tokens["admin"])
        assert await who_am_i(client) == "admin"


async def test_a_python_without_memory_files_logs_in_and_leaves_no_file(
    plane, tmp_path, monkeypatch
):
    """Conda's builds for Linux lack the call."""
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert await identity(plane.api.kubeconfig()) == "admin"
    gc.collect()
    assert list(tmp_path.iterdir()) == []


async def test_a_token_file_beats_a_token_while_it_can_be_read(plane, kubeconfig, tmp_path):
    path = kubeconfig({"token": plane.tokens["admin"], "tokenFile": "token"})
    assert await identity(path) == "admin"
    (tmp_path / "token").write_text(plane.tokens["populator-b"] + "\n")
    assert await identity(path) == "populator-b"


async def test_files_merge_with_the_first_winning_and_empty_ones_skipped(
    plane, kubeconfig, tmp_path, monkeypatch
):
    (tmp_path / "empty").touch()
    first = tmp_path / "elsewhere/config"
    first.parent.mkdir()
    first.write_text("clusters: null\nusers: [{name: sandbox, user: {tokenFile: token}}]")
    (first.parent / "token").write_text(plane.tokens["populator-b"])
    second = kubeconfig({"token": plane.tokens["admin"]})
    (tmp_path / "last").write_text("current-context: other")
    paths = (tmp_path / "empty", "", tmp_path / "absent", first, second, tmp_path / "last")
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))
    assert await identity("") == "populator-b"


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_a_plugin_beside_the_kubeconfig_is_told_what_kubectl_tells_it(
    plane, kubeconfig, plugin, tmp_path, capfd, new_loop
):
    user = plugin(
        'echo "$KUBERNETES_EXEC_INFO" > info; echo "$GREETING $1" >&2',
        {"token": plane.tokens["admin"]},
        args=["there"],
        env=[{"name": "GREETING", "value": "hello"}],
        provideClusterInfo=True,
        interactiveMode="Never",
    )
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}
    path = kubeconfig(user, {"extensions": [extension], "tls-server-name": "kubernetes"})
    with asyncio.Runner(loop_factory=new_loop) as runner:
        assert runner.run(identity(path)) == "admin"
        assert "hello there" in capfd.readouterr().err
        ours = json.loads((tmp_path / "info").read_text())
        (tmp_path / "info").unlink()
        runner.run(run_program(plane.programs / "kubectl", "--kubeconfig", path, "get", "--raw=/"))
    assert ours == json.loads((tmp_path / "info").read_text())
    assert ours["spec"]["cluster"]["config"] == {"audience": "a"}


async def test_a_static_token_beats_a_plugin(plane, kubeconfig, plugin, tmp_path):
    user = plugin("touch ran", {"token": plane.tokens["populator-b"]})
    assert await identity(kubeconfig(user | {"token": plane.tokens["admin"]})) == "admin"
    assert not (tmp_path / "ran").exists()


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


async def test_a_hung_plugin_is_killed_with_its_children(kubeconfig, plugin, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: False)
    path = kubeconfig(plugin("sleep 200 & echo $$ $! > draft; mv draft pids; wait"))
    async with background(identity(path)):
        await eventually((tmp_path / "pids").exists)
        pids = (tmp_path / "pids").read_text().split()
        assert all(map(is_running, pids))
    await eventually(lambda: any(map(is_running, pids)), False)

    monkeypatch.setattr(exec_plugin, "_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(CredentialsError, match=r"did not finish in 0\.1s, and was killed"):
        await identity(path)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"script": "echo s3cret; exit 3"}, "failed with exit code 3"),
        ({"script": "echo s3cret"}, "did not print an ExecCredential"),
        ({"script": "yes s3cret"}, "printed more than"),
        ({"status": {}}, "neither a token nor a certificate"),
        ({"status": {"clientKeyData": "s3cret"}}, "only one of clientCertificateData"),
        ({"status": {"token": "s3cret\nx"}}, "token holds a character"),
        ({"status": {"token": "s3cret"}, "apiVersion": V1 + "beta1"}, "its apiVersion"),
        ({"apiVersion": V1 + "alpha1"}, r"\$\.exec\.apiVersion"),
        ({"command": "./absent", "installHint": "Ask\nus."}, "absent was not found; Ask us."),
        ({"command": "./config"}, "cannot be run"),
        ({"interactiveMode": "Always"}, "interactiveMode Always"),
    ],
)
async def test_a_plugins_fault_is_named(kubeconfig, plugin, monkeypatch, given, message):
    monkeypatch.setattr(os, "isatty", lambda _: False)
    with pytest.raises(CredentialsError, match=message) as error:
        await identity(kubeconfig(plugin(**given)))
    assert "s3cret" not in str(error.value)


def jwt(expiry):
    claims = base64.urlsafe_b64encode(json.dumps({"exp": expiry}).encode()).decode()
    return f"s3cret.{claims.rstrip('=')}.s3cret"


def oidc(id_token):
    config = {"idp-issuer-url": "https://127.0.0.1:1", "client-id": "c", "client-secret": "s3cret"}
    config |= {"id-token": id_token, "refresh-token": "s3cret"}
    return {"auth-provider": {"name": "oidc", "config": config}}


async def test_an_oidc_token_is_used_and_one_that_kubectl_renews_is_picked_up(world, kubeconfig):
    # A service account's token is a JWT that this API server accepts.
    token = await world.token_for("default")
    async with logged_in(kubeconfig(oidc(jwt(time.time() + 3600)))) as client:
        kubeconfig(oidc(token))
        assert await who_am_i(client) == f"system:serviceaccount:{world.namespace}:default"


ENCRYPTED = base64.b64encode(b"Proc-Type: 4,ENCRYPTED").decode()


@pytest.mark.parametrize(
    ("user", "cluster", "message"),
    [
        (oidc(jwt(1)), {}, "refresh-token is not supported"),
        (oidc(None), {}, "refresh-token is not supported"),
        (oidc("s3cret"), {}, "id-token .* is not a JWT"),
        ({"auth-provider": {"name": "gcp"}}, {}, 'auth-provider "gcp" is not supported'),
        (oidc("") | {"exec": {"apiVersion": V1, "command": "./x"}}, {}, "exec and auth-provider"),
        ({"as-groups": ["x"]}, {}, 'need "as"'),
        ({"as": "a\r\nb"}, {}, '"as" holds a character'),
        ({"token": "s3cret", "username": "u"}, {}, "username and password exclude token"),
        ({"token": ["s3cret"]}, {}, r"\$\.token"),
        ({"tokenFile": "absent"}, {}, "cannot read tokenFile"),
        ({"client-certificate-data": "eA=="}, {}, "needs client-key"),
        ({"client-certificate-data": "s3cret!"}, {}, "client-certificate-data is not base64"),
        ({"client-certificate-data": "eA==", "client-key-data": ENCRYPTED}, {}, "is encrypted"),
        ({}, {"certificate-authority-data": "eA=="}, "certificate-authority-data exclude"),
        ({}, {"certificate-authority": os.devnull}, "certificate-authority .* is empty"),
        ({}, {"insecure-skip-tls-verify": True}, "insecure-skip-tls-verify exclude"),
        ({}, {"proxy-url": "socks5://u:s3cret@127.0.0.1:1"}, "proxy-url names a SOCKS"),
    ],
)
async def test_a_field_that_cannot_be_honoured_is_refused_by_name(
    kubeconfig, user, cluster, message
):
    with pytest.raises(CredentialsError, match=message) as error:
        await identity(kubeconfig(user, cluster))
    assert "s3cret" not in str(error.value)


def issue(folder, name, issuer=None, extension="basicConstraints=critical,CA:TRUE"):
    """Writes NAME.crt and NAME.key."""
    (folder / "openssl.cnf").write_text("[req]\ndistinguished_name=names\n[names]\n")
    command = "openssl req -config openssl.cnf -x509 -days 1 -nodes"
    command += " -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    command += f" -subj /CN={name} -addext {extension} -out {name}.crt -keyout {name}.key"
    command += f" -CA {issuer}.crt -CAkey {issuer}.key" if issuer else ""
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


def open_sessions():
    return sum(type(each) is aiohttp.ClientSession and not each.closed for each in gc.get_objects())


async def test_a_bundle_of_one_intermediate_and_client_certificates_that_rotate(
    kubeconfig, plugin, tmp_path, monkeypatch
):
    issue(tmp_path, "root")
    issue(tmp_path, "stranger")
    issue(tmp_path, "intermediate", "root")
    issue(tmp_path, "server", "intermediate", "subjectAltName=DNS:api.test")
    for name in ("first", "second"):
        issue(tmp_path, name, "root", "extendedKeyUsage=clientAuth")
    flags = (
        f"--client-ca-file={tmp_path}/root.crt",
        f"--tls-sni-cert-key={tmp_path}/server.crt,{tmp_path}/server.key",
    )
    launch = ControlPlane.launch

    def with_flags(plane, name, *usual, **options):
        return launch(plane, name, *usual, *(flags if name == "kube-apiserver" else ()), **options)

    def giving(name, **status):
        status["clientCertificateData"] = (tmp_path / f"{name}.crt").read_text()
        status["clientKeyData"] = (tmp_path / f"{name}.key").read_text()
        return plugin("echo >> runs", status)

    monkeypatch.setattr(ControlPlane, "launch", with_flags)
    monkeypatch.setattr(exec_plugin, "RETRY_SECONDS", 0)
    async with control_plane(scheduling=False) as plane:
        cluster = {"server": plane.api.url, "tls-server-name": "api.test"}
        with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
            await identity(kubeconfig({}, cluster | {"certificate-authority": "stranger.crt"}))
        cluster["certificate-authority"] = "intermediate.crt"

        static = {"client-certificate": "first.crt"}
        static["client-key-data"] = encoded(tmp_path / "first.key")
        assert await identity(kubeconfig(static | giving("second"), cluster)) == "first"
        assert not (tmp_path / "runs").exists()

        soon = datetime.fromtimestamp(time.time() + 30, UTC).isoformat()
        path = kubeconfig(giving("first", expirationTimestamp=soon), cluster)
        async with logged_in(path) as client:
            giving("second")
            assert await who_am_i(client) == "first"
            sessions = open_sessions()
            await eventually(lambda: who_am_i(client), "second")
            assert open_sessions() == sessions
        assert (tmp_path / "runs").read_text() == "\n" * 2

        async with logged_in(kubeconfig(giving("stranger"), cluster)) as client:
            giving("first")
            assert await who_am_i(client) == "first"


async def test_the_configuration_serves_the_librarys_own_client(plane):
    credentials = await Credentials.load(Source(str(plane.api.kubeconfig())))
    async with ApiClient(credentials.configuration) as api:
        assert (await CoreV1Api(api).read_namespace("default")).metadata.name == "default"
