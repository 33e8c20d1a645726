import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.reference import ROOT
from tests.support.released import compile_tree

# Seeded, so that a run fails for everyone or for no one.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        # With PYTHONDONTWRITEBYTECODE set, each process that a test starts would compile us anew.
        compile_tree(ROOT)
        # CPU time bounds the run. The control plane's programs trade memory for it, and use one
        # thread each, as waking more costs time when the workers already fill the cores.
        os.environ.update(GOGC="400", GOMEMLIMIT="1GiB", GOMAXPROCS="1")


@pytest.fixture(autouse=True)
def _no_real_cluster(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("KUBERNETES_", "POPULATOR_", "POD_NAMESPACE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("KUBECONFIG", os.devnull)
