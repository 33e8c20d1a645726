"""Records how each load ended: what it revealed about its model, and what caused a failure."""

from collections import Counter

from msgspec import structs

from controller.allocation.capacity import sleepers_per_gpu
from controller.allocation.preloading.loads import SIGNATURE_SECONDS
from controller.engine.context import Context, LogLine
from controller.launcher.template import memory_limit
from controller.model import names
from controller.model.names import Ref
from controller.model.pods import Launcher
from controller.model.preload_jobs import Report, Status
from controller.model.preloaders import Preloader
from controller.model.quantity import format_memory
from controller.model.server_configs import ServerConfig
from controller.planning import loads
from controller.planning.events import EventRecord
from controller.state.node_state import node_state

_FAILED = "PreloadFailed"


class LoadResults:
    def __init__(self, context: Context) -> None:
        self.counts: Counter[tuple[Ref, Status]] = Counter()  # by config
        self.gpu_seconds: dict[Ref, float] = {}  # by config
        self._context, self._cluster = context, context.cluster
        self._history = context.cluster.history
        self._active: dict[Ref, Preloader] = {}  # as they last were, for those that vanish
        self._ended: set[Ref] = set()

    def forget_deleted_configs(self) -> None:
        configs = self._cluster.configs
        self.counts = Counter({each: n for each, n in self.counts.items() if each[0] in configs})
        self.gpu_seconds = {each: n for each, n in self.gpu_seconds.items() if each in configs}

    def follow(self, ref: Ref, now: float) -> None:
        """Records a preloader's end, exactly once. Call it on every change of a preloader."""
        current, last = self._cluster.preloads.pods.get(ref), self._active.pop(ref, None)
        if current and current.is_active:
            self._active[ref] = current
        elif (pod := current or last) and pod.uid and ref not in self._ended:
            self._ended.add(ref)
            self._note_end(pod, now, was_watched=last is not None)
        if current is None:
            self._ended.discard(ref)

    def note_trouble(self, pod: Preloader, launchers: list[Launcher], now: float) -> str:
        """Returns why a running load cannot succeed, if so, and records that as a failure."""
        if why := self._out_of_memory(pod, launchers):
            self._model_failed(pod, why, now)
        elif why := loads.why_stuck(pod, now):
            has_hung = pod.running and not pod.restarts
            (self._model_failed if has_hung else self._node_failed)(pod, why, now)
        return why

    def note_refusal(self, pod: Preloader, why: str, now: float) -> None:
        """Records that a preloader could not be created. All the config's models back off."""
        self._history.place_failed(pod.key.config_ref, why, now)
        self._announce(pod, f"a preloader cannot be created: {why}")

    def note_unsigned(self, pod: Preloader, now: float) -> None:
        """Records a failure if no launcher's signature shows the sleeper that was reported."""
        cluster, sleepers = self._cluster, pod.sleepers()
        kept = (x for x in cluster.launchers(pod.key) if x.uid in sleepers and x.live)
        if sleepers and not any(kept) and now >= pod.reported_at + SIGNATURE_SECONDS:
            self._model_failed(pod, "its launcher's signature never showed it asleep", now)

    def _note_end(self, pod: Preloader, now: float, *, was_watched: bool) -> None:
        job, config, report = pod.job, pod.key.config_ref, pod.report
        if config not in self._cluster.revisions or job.node not in self._cluster.types.nodes:
            return
        if pod.scheduled and was_watched:
            spent = job.gpus * max(now - pod.created, 0)
            self.gpu_seconds[config] = self.gpu_seconds.get(config, 0.0) + spent
        if report is None:
            if pod.finished and not pod.terminating:
                self._node_failed(pod, f"the preloader ended: {pod.waiting or 'no report'}", now)
            return
        if was_watched:
            self.counts.update((config, each.status) for each in report.results)
        if pod.sleepers():
            self._learn(pod, report)
            state = node_state(self._cluster, self._cluster.types.nodes[job.node])
            settings = state.gpu_settings.get(pod.namespace)
            if settings and not sleepers_per_gpu(settings) and not pod.v1_loads:
                # The report shows that the GPUs have no room for sleepers, so discard the load.
                self._cluster.preloads.stopping[pod.ref] = now
        self._note_free_gpus(pod, report)
        if report.node_fault:
            self._node_failed(pod, report.node_fault, now)
        else:
            self._note_results(pod, report, now)

    def _note_free_gpus(self, pod: Preloader, report: Report) -> None:
        """Records that the preloader's GPUs cannot belong to workloads that are older than it."""
        others = self._history.other_pods.get(pod.job.node)
        if others and others.gpus and pod.created >= others.gpus_since:
            gpus = tuple(sorted({*others.not_theirs, *report.gpus}))[:64]
            self._history.other_pods[pod.job.node] = structs.replace(others, not_theirs=gpus)
            self._history.touch()

    def _note_results(self, pod: Preloader, report: Report, now: float) -> None:
        launchers = {each.uid: each for each in self._cluster.launchers(pod.key)}
        assigned = pod.job.assign([*report.gpus])
        outcomes = zip(pod.job.launchers, assigned, report.results, strict=False)
        for hidden, gpus, result in outcomes:
            launcher = launchers.get(hidden.uid)
            # If someone has deleted its launcher, the load says nothing about the model.
            if result.status is Status.FAILED and launcher and not launcher.terminating:
                why = (
                    self._out_of_memory(pod, [launcher]) or f"{result.message} (in {launcher.name})"
                )
                self._history.suspect(pod.key, gpus, now)
                self._model_failed(pod, why, now)
        was_needed = any(assigned) or not report.gpus
        is_idle = was_needed and all(each.status is Status.SKIPPED for each in report.results)
        if is_idle and not pod.terminating:
            said = next(filter(None, (each.message for each in report.results)), "it gave no cause")
            self._node_failed(pod, f"the preloader loaded nothing: {said}", now)

    def _learn(self, pod: Preloader, report: Report) -> None:
        history, job, config = self._history, pod.job, pod.key.config_ref
        history.end_place_failure(pod.key)
        history.end_place_failure(config)
        if report.backed_up_mebibytes:
            history.learn(config, job.model.digest, backed_up_mebibytes=report.backed_up_mebibytes)
        if report.seconds:
            history.learn(config, job.model.digest, load_seconds=round(report.seconds))
        if report.gpu_mebibytes:
            known = history.gpu_mebibytes.setdefault(config, {})
            hardware = self._cluster.types.nodes[job.node].hardware
            if known.get(hardware) != (
                least := min(report.gpu_mebibytes, known.get(hardware, 2**26))
            ):
                known[hardware] = least
                history.touch()
                self._context.allocator.touch_nodes(self._cluster.occupancy.nodes_of(config))
        if all(each.status is not Status.FAILED for each in report.results):
            for model in self._models(pod):
                history.end_preload_failure(model.ref, job.template_hash)
        fields = {
            "model": job.model.name,
            "key": str(pod.key),
            "sleepers": str(len(pod.sleepers())),
        }
        self._context.log.append(LogLine("preloaded a model", fields, "info"))

    def _out_of_memory(self, pod: Preloader, launchers: list[Launcher]) -> str:
        if (launcher := next((each for each in launchers if each.out_of_memory), None)) is None:
            return ""
        cluster, config = self._cluster, pod.key.config_ref
        limit = ""
        for revision in (cluster.revisions.get(config), cluster.templates.staging_of(config)):
            if revision and revision.template and revision.hash == launcher.template_hash:
                amount = memory_limit(revision.template)
                limit = f", which is {format_memory(int(amount))}" if amount < float("inf") else ""
        return (
            f"launcher {launcher.name} ran out of memory; raise the memory limit of its "
            f"{names.INFERENCE_CONTAINER} container{limit}"
        )

    def _model_failed(self, pod: Preloader, why: str, now: float) -> None:
        for model in self._models(pod):
            self._history.preload_failed(model, pod.job.template_hash, why, now)
        self._announce(pod, f"the preload on {pod.job.node} failed: {why}")

    def _node_failed(self, pod: Preloader, why: str, now: float) -> None:
        self._history.place_failed(pod.key, why, now)
        self._announce(pod, f"the preload on {pod.job.node} failed: {why}")

    def _announce(self, pod: Preloader, text: str) -> None:
        sleepers = self._context.allocator.sleepers
        self._context.allocator.touch_nodes((pod.job.node, *sleepers.stagings.unproven_nodes))
        for model in self._models(pod):
            self._context.events.append(
                EventRecord(model, _FAILED, text, once_per=(pod.ref, model.name))
            )

    def _models(self, pod: Preloader) -> list[ServerConfig]:
        return self._cluster.inventory.models_with(pod.key.config_ref, pod.job.model.digest)
