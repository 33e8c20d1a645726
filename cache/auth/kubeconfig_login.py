"""Logs in with a kubeconfig's cluster and user, by client-go's rules of precedence."""

import base64
import math
import time
from pathlib import Path
from urllib.parse import quote

import msgspec

from cache.auth import exec_plugin
from cache.auth.kubeconfig import AuthProvider, Cluster, User
from cache.auth.login import Login, bearer, bearer_from, header_value, read_file
from cache.errors import CredentialsError

_LEGAL_IN_HEADER_NAME = "!#$&'*+^`|"


class _Claims(msgspec.Struct):
    exp: float = math.inf


async def log_in(cluster: Cluster, user: User) -> Login:
    if not cluster.server.startswith(("https://", "http://")):
        raise CredentialsError("its cluster has no server URL")
    if cluster.proxy_url.startswith("socks"):
        raise CredentialsError("proxy-url names a SOCKS proxy; only HTTP proxies are supported")
    if user.exec and user.auth_provider:
        raise CredentialsError("exec and auth-provider exclude each other")
    login = Login(
        cluster.server.rstrip("/"),
        insecure=cluster.insecure_skip_tls_verify,
        tls_server_name=cluster.tls_server_name,
        proxy=cluster.proxy_url,
        impersonation=_impersonation(user),
    )
    if not cluster.server.startswith("https://"):
        return login  # As kubectl, we send no credentials in the clear.
    login.authorization = _authorization(user)
    _add_certificates(login, cluster, user)
    if user.exec and not (login.authorization or login.certificate):
        await exec_plugin.add_credential(login, user.exec, cluster)
    return login


def _add_certificates(login: Login, cluster: Cluster, user: User) -> None:
    login.authority = _pem(
        "certificate-authority", cluster.certificate_authority, cluster.certificate_authority_data
    )
    if login.authority and login.insecure:
        raise CredentialsError(
            "certificate-authority and insecure-skip-tls-verify exclude each other"
        )
    login.certificate = _pem(
        "client-certificate", user.client_certificate, user.client_certificate_data
    )
    if login.certificate:
        login.key = _pem("client-key", user.client_key, user.client_key_data)
        if not login.key:
            raise CredentialsError("client-certificate needs client-key or client-key-data")


def _pem(field: str, path: str, data: str) -> bytes:
    if path and data:
        raise CredentialsError(f"{field} and {field}-data exclude each other")
    if path:
        return read_file(Path(path), field)
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise CredentialsError(f"{field}-data is not base64") from None


def _authorization(user: User) -> str:
    if user.username or user.password:
        if user.token or user.token_file:
            raise CredentialsError("username and password exclude token and tokenFile")
        return "Basic " + base64.b64encode(f"{user.username}:{user.password}".encode()).decode()
    if user.token_file:
        try:
            return bearer_from(Path(user.token_file), "tokenFile")
        except CredentialsError:
            if not user.token:
                raise
    if user.token:
        return bearer(user.token, "token")
    return _provider_token(user.auth_provider) if user.auth_provider else ""


def _provider_token(provider: AuthProvider) -> str:
    """Never refreshes: that may spend the refresh token, and we cannot save its successor."""
    if provider.name != "oidc":
        raise CredentialsError(
            f'auth-provider "{provider.name}" is not supported; use an exec plugin'
        )
    token = str(provider.config.get("id-token", ""))
    if not token or _expiry(token) <= time.time():
        raise CredentialsError(
            'the id-token of auth-provider "oidc" is missing or expired, and refresh-token is not '
            "supported; run kubectl against the cluster to renew it, or use an exec plugin"
        )
    return bearer(token, "id-token")


def _expiry(token: str) -> float:
    try:
        _, claims, _ = token.split(".")
        return msgspec.json.decode(base64.urlsafe_b64decode(claims + "=="), type=_Claims).exp
    except (ValueError, msgspec.DecodeError):
        raise CredentialsError('the id-token of auth-provider "oidc" is not a JWT') from None


def _impersonation(user: User) -> tuple[tuple[str, str], ...]:
    if not user.as_user:
        if user.as_uid or user.as_groups or user.as_user_extra:
            raise CredentialsError('as-uid, as-groups and as-user-extra need "as"')
        return ()
    headers = [("Impersonate-User", header_value(user.as_user, '"as"'))]
    if user.as_uid:
        headers.append(("Impersonate-Uid", header_value(user.as_uid, "as-uid")))
    headers += [("Impersonate-Group", header_value(each, "as-groups")) for each in user.as_groups]
    for key, values in user.as_user_extra.items():
        name = f"Impersonate-Extra-{quote(key, safe=_LEGAL_IN_HEADER_NAME)}"
        headers += [(name, header_value(each, "as-user-extra")) for each in values]
    return tuple(headers)
