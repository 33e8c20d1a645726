"""The figures of one simulation, as plain values."""

from collections import Counter, defaultdict
from statistics import fmean

from controller.model.fields import Json
from controller.model.names import Ref
from controller.model.quantity import UNIT
from controller.reporting.starts import Miss, Path
from controller.simulation.hardware import Model
from controller.simulation.requesters import Visit
from controller.simulation.run import Played

AFTER_ROLLOUT_SECONDS = 900.0
# A preloader gives up its GPUs, and a trim takes effect, well within these.
_BRIEF_GPU_WAIT_SECONDS, _BRIEF_EXCESS_SECONDS = 10, 60
_MOST_WAITING_SHARE = 0.05


def faults_of(summary: Json) -> list[str]:
    """Returns what went wrong in a run. A set-up with any of these is never recommended."""
    faults = []
    if failed := summary["failedStarts"]:
        faults.append(f"{failed} of the starts found too little GPU memory free, and failed")
    if summary["unserved"] and not lacks_gpus(summary):
        faults.append(f"{summary['unserved']} of the requesters were never served")
    if kills := summary["outOfMemory"]:
        faults.append(f"launchers passed their memory limit ({kills} OOM kills)")
    if nodes := summary["overfullNodes"]:
        faults.append(f"{nodes} of the nodes ran out of memory")
    if (seconds := summary["longestSecondsPastLimit"]) > _BRIEF_EXCESS_SECONDS:
        faults.append(f"sleepers kept a GPU or a node past its limit for up to {seconds:.0f}s")
    return faults


def lacks_gpus(summary: Json) -> bool:
    """Whether so many starts waited for a GPU that the fleet is too small.

    Where starts fail, it is their requesters that hold the GPUs.
    """
    is_many = summary["waitedForGpu"] > _MOST_WAITING_SHARE * summary["starts"]
    return is_many and not summary["failedStarts"]


def summarize(played: Played) -> Json:
    by_model: dict[Ref, list[Visit]] = defaultdict(list)
    for visit in played.visits:
        by_model[visit.arrival.model].append(visit)
    return _starts(played.visits) | {
        "launchers": round(played.launchers.mean(), 1),
        "peakLaunchers": played.launchers.peak,
        "hostMemoryBytes": int(played.memory.mean()) // UNIT,
        "peakHostMemoryBytes": played.memory.peak // UNIT,
        "outOfMemory": played.out_of_memory,
        "peakNodeMemoryBytes": played.peak_node_memory // UNIT,
        "overfullNodes": played.overfull_nodes,
        "peakGpusWanted": played.peak_gpus,
        "longestSecondsPastLimit": round(played.longest_excess, 1),
        "preloads": played.preloads,
        "preloadingGpuShare": round(played.preloading_share, 5),
        "afterRollout": _after_rollout(played),
        "models": [
            {"namespace": ref.namespace, "name": ref.name}
            | _traits(played.models[ref])
            | _starts(visits)
            | {"whySpareMissing": played.lacking_spares.get(ref, "")}
            for ref, visits in sorted(by_model.items(), key=lambda each: (-len(each[1]), each[0]))
        ],
    }


def _traits(model: Model) -> Json:
    return {
        "sizeBytes": model.size // UNIT,
        "loadSeconds": round(model.load, 1),
        "wakeSeconds": round(model.wake, 1),
        "hasSleepMode": model.frees_gpu,
    }


def _starts(visits: list[Visit]) -> Json:
    served = [each for each in visits if each.wait is not None]
    paths, waits = Counter(x.path for x in served), sorted(each.wait or 0.0 for each in served)
    causes = Counter(x.cause or Miss.UNKNOWN.value for x in served if x.path is not Path.HOT)
    gpu_waits = [each.gpu_wait for each in visits if each.gpu_wait is not None]
    prompt = sum(each <= _BRIEF_GPU_WAIT_SECONDS for each in gpu_waits)
    return {
        "starts": len(visits),
        **{path.value: round(paths[path] / max(len(visits), 1), 4) for path in Path},
        "unserved": len(visits) - len(served),
        "failedStarts": sum(each.failed for each in visits),
        "meanWaitSeconds": round(fmean(waits or [0]), 1),
        "p95WaitSeconds": round(waits[len(waits) * 95 // 100] if waits else 0, 1),
        "waitedForGpu": len(visits) - prompt,
        "meanGpuWaitSeconds": round(fmean(gpu_waits or [0]), 1),
        "causes": dict(causes.most_common()),
    }


def _after_rollout(played: Played) -> Json | None:
    if (at := played.edited_at) is None:
        return None
    soon = [x for x in played.visits if at <= x.arrival.time < at + AFTER_ROLLOUT_SECONDS]
    return {"editedAfterSeconds": round(at - played.visits[0].arrival.time)} | _starts(soon)
