"""The custom resources that we use."""

from cache.resources import Resource
from controller.model.names import API_VERSION

POLICIES = Resource(API_VERSION, "launcherpopulationpolicies")
CONFIGS = Resource(API_VERSION, "launcherconfigs")
SERVER_CONFIGS = Resource(API_VERSION, "inferenceserverconfigs")
POD_GROUPS = Resource("scheduling.run.ai/v2alpha2", "podgroups")
