"""A LauncherConfig's current template, and what the API server makes of it."""

from enum import Enum

from msgspec import Struct, structs

from controller.launcher.template import Template, build_template, tolerations_of, with_gpu_limit
from controller.model import names
from controller.model.configs import NO_OPTIONS, Config, ConfigOptions
from controller.model.fields import InvalidError, invalid
from controller.model.nodes import Toleration
from controller.model.requests import Requests, requests_of
from controller.state.options import Options


class DryRunResult(Enum):
    UNTRIED = "untried"
    ACCEPTED = "accepted"
    INVALID = "rejected"
    """The API server finds the Pod itself wrong."""
    DENIED = "refused"
    OVER_QUOTA = "over quota"
    """Quota is checked last, so the Pod is otherwise acceptable."""


class DryRun(Struct, frozen=True, omit_defaults=True):
    """What admission last did to a template's Pod, in a dry run or a real create."""

    verdict: DryRunResult = DryRunResult.UNTRIED
    message: str = ""
    tolerations: tuple[Toleration, ...] = ()
    """As admission left them."""
    warnings: tuple[str, ...] = ()
    requests: Requests = ()
    """As admission left them."""


class Revision(Struct, frozen=True):
    template: Template | None
    dry_run: DryRun = DryRun()
    error: str = ""
    options: ConfigOptions = NO_OPTIONS

    @property
    def malformed(self) -> str:
        """Why the template is invalid, if it is. Its launchers are then not created or deleted."""
        invalid = self.dry_run.verdict is DryRunResult.INVALID
        return self.error or (self.dry_run.message if invalid else "")

    @property
    def untried(self) -> bool:
        return self.dry_run.verdict is DryRunResult.UNTRIED and not self.error

    @property
    def usable(self) -> bool:
        return not (self.malformed or self.untried)

    @property
    def hash(self) -> str:
        return self.template.hash if self.template else ""

    @property
    def warnings(self) -> tuple[str, ...]:
        of_template = (*self.template.warnings, *self.dry_run.warnings) if self.template else ()
        return (*of_template, *self.options.warnings)


def revise(config: Config, previous: Revision | None, options: Options) -> Revision:
    """Builds a config's revision. It keeps the previous dry run if the Pod is the same."""
    try:
        template = build_template(config, options.accelerators, options.kai_scheduler_name)
        template = with_gpu_limit(template)
        _refuse_individual_fields(template)
    except InvalidError as error:
        return Revision(None, error=str(error), options=config.options)
    if previous and previous.template and previous.template.pod == template.pod:
        return structs.replace(previous, template=template, error="", options=config.options)
    pod = template.pod
    as_written = DryRun(tolerations=tolerations_of(pod), requests=requests_of(pod["spec"]))
    return Revision(template, as_written, options=config.options)


def keep_alive(revision: Revision | None, options: Options) -> float:
    """Returns how long a config's surplus launchers stay if they have sleepers."""
    own = revision.options.keep_alive if revision else None
    return options.demand_grace if own is None else own


def _refuse_individual_fields(template: Template) -> None:
    if node := template.pod["spec"].get("nodeName"):
        problem = "would put the launchers of every node on that one; remove it"
        raise invalid("spec.podTemplate.spec.nodeName", node, problem)
    if requester := template.pod["metadata"]["annotations"].get(names.REQUESTER):
        path = f"spec.podTemplate.metadata.annotations[{names.REQUESTER}]"
        raise invalid(path, requester, "would mark every launcher as bound; remove it")
