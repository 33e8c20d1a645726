import os

import pytest
from hypothesis import HealthCheck, settings

# Seeded, so that a run fails for everyone or for no one.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_real_cluster(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("KUBERNETES_", "POPULATOR_", "POD_NAMESPACE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("KUBECONFIG", os.devnull)
