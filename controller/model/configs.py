"""LauncherConfigs and InferenceServerConfigs."""

from typing import Any

from msgspec import Struct

from controller.model.fields import InvalidError, Json, as_map, as_text
from controller.model.wire import ANYTHING, Encoded, Metadata, decode_as, split_custom


class Config(Struct, frozen=True):
    meta: Metadata
    status: Json
    pod_template: Any = None
    """As stored. Building the launcher checks it."""
    error: str = ""


class ServerConfig(Struct, frozen=True):
    namespace: str
    name: str
    config: str


def decode_config(encoded: Encoded) -> Config:
    meta, spec, status = split_custom(encoded)
    try:
        return Config(meta, status, as_map(decode_as(ANYTHING, spec), "spec").get("podTemplate"))
    except InvalidError as error:
        return Config(meta, status, error=str(error))


def decode_server_config(encoded: Encoded) -> ServerConfig:
    meta, spec, _ = split_custom(encoded)
    config = as_map(decode_as(ANYTHING, spec), "spec").get("launcherConfigName")
    return ServerConfig(meta.namespace, meta.name, as_text(config, "spec.launcherConfigName"))
