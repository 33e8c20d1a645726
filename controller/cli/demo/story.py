"""What happens in the demo, and what must be true after each step."""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

import anyio

from controller.cli.inspector import Inspector, leader_state_from
from controller.cli.promotion import prepare, promote
from controller.model.names import Ref
from controller.reporting.rollouts import staging_of
from controller.sandbox import objects
from controller.sandbox.admin import Admin, Json, steering_policy
from controller.sandbox.launchers import Start
from controller.sandbox.objects import annotation, is_live, is_ready, label, name_of

NAMESPACE = "models"
# No name here is also in manifests/examples, so that those can be applied to the sandbox.
CONFIG = "demo"
FLEET: dict[str, Mapping[str, object]] = {
    "h100-1": {"nvidia.com/gpu": 8, "memory": "1536Gi"},
    "h100-2": {"nvidia.com/gpu": 8, "memory": "1536Gi"},
    "l4-1": {"nvidia.com/gpu": 1},
    "amd-1": {"amd.com/gpu": 2},
    "aliyun-1": {"aliyun.com/gpu-count": 2, "aliyun.com/gpu-mem": 32},
    "cpu-1": {},
}
_GPUS = "accelerator.fma.llm-d.ai/gpu"
_REQUESTERS = [f"summary-{number}" for number in range(1, 6)]
_NEW_IMAGE = "example.test/launcher:2"


@dataclass(frozen=True)
class Step:
    title: str
    act: Callable[[], Awaitable[None]]
    ready: dict[str, int] | None
    """The launchers on each node. None where preloading decides how many there are."""
    bound: int
    outcome: str
    check: Callable[[list[Json]], bool] | None = None
    """What else must be true, given the launchers."""


def labels_of(resources: Mapping[str, object]) -> dict[str, str]:
    return {"nvidia.com/gpu.present": "true"} if "nvidia.com/gpu" in resources else {}


def _pool(h100_1: int, h100_2: int) -> dict[str, int]:
    return {"h100-1": h100_1, "h100-2": h100_2, "l4-1": 1, "amd-1": 1, "aliyun-1": 1}


def _model(name: str, annotations: Mapping[str, str] | None = None) -> Json:
    options = f"--model {name} --enable-sleep-mode --gpu-memory-utilization 0.85"
    return objects.server_config(name, CONFIG, options=options, annotations=annotations)


def _image_of(launcher: Json) -> str:
    return str(launcher["spec"]["containers"][0]["image"])


def _is_staged_everywhere(launchers: list[Json]) -> bool:
    staged = (pod for pod in launchers if _image_of(pod) == _NEW_IMAGE)
    return {pod["spec"]["nodeName"] for pod in staged} == _pool(1, 1).keys()


class Story:
    def __init__(self, admin: Admin, starts: Sequence[Start]) -> None:
        """`starts` is the binder's own record."""
        self._admin, self._starts = admin, starts
        self._staged: set[str] = set()
        self._must_stay: set[str] = set()
        self._must_go: set[str] = set()
        self.steps: tuple[Step, ...] = (
            Step(
                "Two policies ask for 1 launcher on any GPU node, and 3 on 8-GPU nodes",
                self._fill,
                _pool(3, 3),
                0,
                "9 launchers are Ready, and none is on the CPU node",
            ),
            Step(
                "Five requesters arrive on h100-1, two more than the policy covers",
                self._request,
                _pool(5, 3),
                5,
                "demand raised h100-1 to 5 launchers, all bound",
            ),
            Step(
                "A launcher on h100-2 is killed",
                self._kill,
                _pool(5, 3),
                5,
                "a new launcher took its place",
            ),
            Step(
                "The policy for 8-GPU nodes shrinks from 3 to 1",
                self._shrink,
                _pool(5, 1),
                5,
                "h100-2 is down to 1, and no bound launcher was touched",
            ),
            Step(
                "The requesters leave",
                self._leave,
                _pool(1, 1),
                0,
                "h100-1 is back to 1 launcher, which holds a sleeping model",
            ),
            Step(
                "Another model runs on l4-1, leaves, and returns with no node named",
                self._leave_and_return,
                _pool(1, 1),
                1,
                "the admission policy led it to its sleeper, and the binder counts a hot start",
                self._returned_hot,
            ),
            Step(
                "A model that has never run is annotated with preload, and then requested",
                self._preload,
                None,
                1,
                "a preloader had put it to sleep, so its very first start was hot",
                lambda _: self._was_hot("vision-1"),
            ),
            Step(
                "A new launcher image is staged",
                self._stage,
                None,
                0,
                "each node has staged launchers, and the preloaded model is carried over",
                _is_staged_everywhere,
            ),
            Step(
                "The image is promoted, and at once requesters arrive on every GPU node",
                self._promote,
                None,
                5,
                "all five run on the new image, with no cold start, and the preloaded model is hot",
                self._served_by_staged,
            ),
        )

    async def set_the_scene(self) -> None:
        await self._admin.create_namespace()
        for name, resources in FLEET.items():
            await self._admin.create(objects.node(name, resources, labels_of(resources)))
        notes = {"rollback-window": "0s"}
        await self._admin.apply(objects.config(CONFIG, annotations=notes, max_instances=1))
        for item in steering_policy():
            await self._admin.apply(item)
        await self._admin.apply(_model("summary"))
        await self._admin.apply(_model("search"))

    async def free_the_gpus(self) -> None:
        """Ends the requesters. While they run, a spare is missing, and `status --wait` fails."""
        for start in self._starts:
            await self._admin.delete("Pod", start.requester)

    async def has_happened(self, step: Step) -> bool:
        """Judged from the API server's own list of Pods."""
        launchers = await self._launchers()
        names = {pod["metadata"]["name"] for pod in launchers}
        return (
            all(is_live(pod) and is_ready(pod) for pod in launchers)
            and step.ready in (None, Counter(pod["spec"]["nodeName"] for pod in launchers))
            and sum(bool(annotation(pod, "requester")) for pod in launchers) == step.bound
            and self._must_stay <= names
            and not self._must_go & names
            and (step.check is None or step.check(launchers))
        )

    async def _launchers(self) -> list[Json]:
        return await self._admin.items("Pod", objects.LAUNCHERS)

    async def _names_on(self, node: str) -> set[str]:
        launchers = await self._launchers()
        return {pod["metadata"]["name"] for pod in launchers if label(pod, "node-name") == node}

    async def _set_policy(self, name: str, count: int, least_gpus: int) -> None:
        ranges = {_GPUS: {"min": least_gpus}}
        await self._admin.apply(objects.policy(name, {CONFIG: count}, ranges=ranges))

    async def _fill(self) -> None:
        await self._set_policy("any-gpu", 1, least_gpus=1)
        await self._set_policy("big-nodes", 3, least_gpus=8)

    async def _request(self) -> None:
        for name in _REQUESTERS:
            await self._admin.create(objects.requester(name, "h100-1", "summary"))

    async def _kill(self) -> None:
        self._must_stay = await self._names_on("h100-1")
        victim = min(await self._names_on("h100-2"))
        self._must_go.add(victim)
        await self._admin.delete("Pod", victim)

    async def _shrink(self) -> None:
        await self._set_policy("big-nodes", 1, least_gpus=8)

    async def _leave(self) -> None:
        self._must_stay = set()
        for name in _REQUESTERS:
            await self._admin.delete("Pod", name)

    async def _leave_and_return(self) -> None:
        await self._admin.create(objects.requester("search-1", "l4-1", "search"))
        while not self._start_of("search-1"):
            await anyio.sleep(0.1)
        await self._admin.delete("Pod", "search-1")
        while not await self._admin.items("Pod", objects.ASLEEP + "search"):
            await anyio.sleep(0.1)
        await self._admin.create(objects.gpu_requester("search-2", "search"))

    def _returned_hot(self, _: list[Json]) -> bool:
        start = self._start_of("search-2")
        return start is not None and (start.node, start.path) == ("l4-1", "hot")

    async def _preload(self) -> None:
        await self._admin.delete("Pod", "search-2")
        notes = {"preload": "1", "preload-nodes": f"{objects.HOSTNAME}=l4-1"}
        await self._admin.apply(_model("vision", notes))
        await self._request_when_asleep("vision-1", objects.IMAGE)

    async def _request_when_asleep(self, name: str, image: str) -> str:
        """Returns the node that the scheduler chose for the preloaded model."""
        spares = f"next.{objects.OURS}vision"
        while image not in map(_image_of, await self._admin.items("Pod", spares)):
            await anyio.sleep(0.1)
        await self._admin.create(objects.gpu_requester(name, "vision"))
        while not (start := self._start_of(name)):
            await anyio.sleep(0.1)
        return start.node

    def _was_hot(self, requester: str) -> bool:
        start = self._start_of(requester)
        return start is not None and start.path == "hot"

    async def _stage(self) -> None:
        await self._admin.delete("Pod", "vision-1")
        while await self._admin.items("Pod", objects.FMA + "dual"):
            await anyio.sleep(0.1)
        notes = {"next-for": CONFIG}
        await self._admin.apply(
            objects.config(f"{CONFIG}-next", _NEW_IMAGE, annotations=notes, max_instances=1)
        )
        while not await self._is_staged():
            await anyio.sleep(0.3)

    async def _is_staged(self) -> bool:
        inspector = await self._inspector()
        state = staging_of(inspector.cluster, Ref(NAMESPACE, CONFIG), inspector.counts)
        return state is not None and state.complete

    async def _inspector(self) -> Inspector:
        leader = await leader_state_from(self._admin.client, (NAMESPACE,), {})
        inspector = Inspector(self._admin.client, (NAMESPACE,), NAMESPACE, {}, leader)
        await inspector.read()
        inspector.decide()
        return inspector

    async def _promote(self) -> None:
        launchers = await self._launchers()
        self._staged = {name_of(pod) for pod in launchers if _image_of(pod) == _NEW_IMAGE}
        inspector = await self._inspector()
        await promote(inspector.client, prepare(inspector, Ref(NAMESPACE, CONFIG)))
        hot_node = await self._request_when_asleep("vision-2", _NEW_IMAGE)
        for node in _pool(1, 1).keys() - {hot_node}:
            await self._admin.create(objects.requester(f"summary-{node}", node, "summary"))

    def _served_by_staged(self, launchers: list[Json]) -> bool:
        starts = [each for each in self._starts if each.launcher in self._staged]
        none_waited = len(starts) == len(_pool(1, 1)) and not any(x.waited_for_boot for x in starts)
        return (
            none_waited
            and self._was_hot("vision-2")
            and set(map(_image_of, launchers)) == {_NEW_IMAGE}
        )

    def _start_of(self, requester: str) -> Start | None:
        return next((each for each in self._starts if each.requester == requester), None)
