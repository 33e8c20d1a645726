"""A LauncherConfig's current template, and what the API server makes of it."""

import re
from enum import Enum

from msgspec import Struct

from controller.launcher.template import Template, build_template, tolerations_of, with_gpu_limit
from controller.model import names
from controller.model.configs import Config
from controller.model.fields import InvalidError, invalid
from controller.model.nodes import Toleration
from controller.planning.options import Options

REFUSED = "launchers cannot be created: "
REJECTED = "the API server rejects the launcher Pod: "
ALTERED = REFUSED + "admission alters the labels or annotations that identify a launcher"

_POD_PREFIX = re.compile(r'^(pods "[^"]*" is forbidden|Pods? "[^"]*" is invalid): ', re.IGNORECASE)
_QUOTA_USAGE = re.compile(r", used: .*?(?=, limited: )")
_TOKEN_VOLUME = re.compile(r"kube-api-access-[a-z0-9]{5}")


class Verdict(Enum):
    """The outcome of a dry-run create."""

    UNTRIED = "untried"
    ACCEPTED = "accepted"
    REJECTED = "rejected"
    REFUSED = "refused"
    OVER_QUOTA = "over quota"
    """Quota is checked last, so the Pod is otherwise acceptable."""

    @property
    def final(self) -> bool:
        return self in (Verdict.ACCEPTED, Verdict.REJECTED)


class Trial(Struct, frozen=True):
    verdict: Verdict = Verdict.UNTRIED
    message: str = ""
    tolerations: tuple[Toleration, ...] = ()
    """As admission left them."""
    warnings: tuple[str, ...] = ()


class Revision(Struct, frozen=True):
    template: Template | None
    trial: Trial = Trial()
    error: str = ""

    @property
    def malformed(self) -> str:
        """Why nothing may be created or deleted, if that is so."""
        return self.trial.message if self.trial.verdict is Verdict.REJECTED else self.error

    @property
    def warnings(self) -> tuple[str, ...]:
        return (*self.template.warnings, *self.trial.warnings) if self.template else ()


def revise(config: Config, previous: Revision | None, options: Options) -> Revision:
    """Keeps the previous revision, and so its trial, if the Pod is the same."""
    try:
        template = build_template(config, options.accelerators, options.kai_scheduler_name)
        template = with_gpu_limit(template)
        _refuse_individual_fields(template)
    except InvalidError as error:
        return Revision(None, error=str(error))
    if previous and previous.template == template:
        return previous
    return Revision(template, Trial(tolerations=tolerations_of(template.pod)))


def steady_words(message: str, name: str) -> str:
    """A refusal without the parts that differ between attempts, so that status does not churn."""
    message = _POD_PREFIX.sub("", message).replace(name, "<name>")
    return _TOKEN_VOLUME.sub("kube-api-access", _QUOTA_USAGE.sub("", message))[:1000]


def is_over_quota(message: str) -> bool:
    return "exceeded quota" in message


def _refuse_individual_fields(template: Template) -> None:
    if node := template.pod["spec"].get("nodeName"):
        problem = "would put the launchers of every node on that one; remove it"
        raise invalid("spec.podTemplate.spec.nodeName", node, problem)
    if requester := template.pod["metadata"]["annotations"].get(names.REQUESTER):
        path = f"spec.podTemplate.metadata.annotations[{names.REQUESTER}]"
        raise invalid(path, requester, "would mark every launcher as bound; remove it")
