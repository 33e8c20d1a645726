"""Ways of logging in, against the real API server."""

import json
import sys

import pytest
import yaml

from cache.client import Client
from cache.credentials import Credentials, CredentialsError, Source
from cache.errors import ApiError
from controller.sandbox.control_plane import write_kubeconfig

PLUGIN = """
import json, sys
print(json.dumps({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential",
                  "status": {"token": open(sys.argv[1]).read()}}))
"""


async def who_am_i(client):
    review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
    reply = await client.request(
        "POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", review
    )
    return json.loads(reply)["status"]["userInfo"]["username"]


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
