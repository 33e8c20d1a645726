"""An InferenceServerConfig as the binder hashes it, and as it gives it to a launcher."""

from functools import lru_cache

import msgspec
from msgspec import Struct

from controller.launcher import go_yaml
from controller.model.preloads import ModelSpec
from controller.model.server_configs import ServerConfig

_MOST_BYTES = 16 * 1024


class _Server(Struct, omit_defaults=True):
    """The fields that FMA v0.6 knows. A binder that hashes more shows it at its first bind."""

    port: int = 0
    options: str = ""
    env_vars: dict[str, str] = {}
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


def model_spec(model: ServerConfig, pool: tuple[int, ...] = ()) -> ModelSpec | None:
    """Returns the model on its own port, or on the pool's first if the pool lacks that one.

    Returns None unless `has_spec`.
    """
    if not has_spec(model, pool):
        return None
    port, encoded = _port(model, pool), msgspec.json.encode(model.server)
    return _model_spec(model.name, model.digest, model.options_on(port), port, encoded)


def has_spec(model: ServerConfig, pool: tuple[int, ...]) -> bool:
    """Whether the model has a port, is well-formed, and fits into a preloader's job."""
    if not _port(model, pool) or len(encoded := msgspec.json.encode(model.server)) > _MOST_BYTES:
        return False
    try:
        msgspec.json.decode(encoded, type=_Server)
    except msgspec.ValidationError:
        return False
    return True


def _port(model: ServerConfig, pool: tuple[int, ...]) -> int:
    return pool[0] if pool and model.port not in pool else model.port


@lru_cache(maxsize=256)
def _model_spec(name: str, digest: str, options: str, port: int, encoded: bytes) -> ModelSpec:
    server = msgspec.json.decode(encoded, type=_Server)
    text = go_yaml.encode(msgspec.to_builtins(server))
    return ModelSpec(name, digest, text, options, port, server.env_vars)
