"""The figures of one simulation, as plain values."""

from collections import Counter, defaultdict
from statistics import fmean

from controller.model.fields import Json
from controller.model.names import Ref
from controller.model.quantity import UNIT
from controller.reporting.starts import Miss, Path
from controller.simulation.requesters import Visit
from controller.simulation.run import Played

AFTER_ROLLOUT_SECONDS = 900.0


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
        "longestSecondsPastLimit": round(played.longest_excess, 1),
        "preloads": played.preloads,
        "preloadingGpuShare": round(played.preloading_share, 5),
        "afterRollout": _after_rollout(played),
        "models": [
            {"namespace": ref.namespace, "name": ref.name}
            | _starts(visits)
            | {"whySpareMissing": played.lacking_spares.get(ref, "")}
            for ref, visits in sorted(by_model.items(), key=lambda each: (-len(each[1]), each[0]))
        ],
    }


def _starts(visits: list[Visit]) -> Json:
    served = [each for each in visits if each.wait is not None]
    paths, waits = Counter(x.path for x in served), sorted(each.wait or 0.0 for each in served)
    causes = Counter(x.cause or Miss.UNKNOWN.value for x in served if x.path is not Path.HOT)
    return {
        "starts": len(visits),
        **{path.value: round(paths[path] / max(len(visits), 1), 4) for path in Path},
        "unserved": len(visits) - len(served),
        "failedStarts": sum(each.failed for each in visits),
        "meanWaitSeconds": round(fmean(waits or [0]), 1),
        "p95WaitSeconds": round(waits[len(waits) * 95 // 100] if waits else 0, 1),
        "causes": dict(causes.most_common()),
    }


def _after_rollout(played: Played) -> Json | None:
    if (at := played.edited_at) is None:
        return None
    soon = [x for x in played.visits if at <= x.arrival.time < at + AFTER_ROLLOUT_SECONDS]
    return {"editedAfterSeconds": round(at - played.visits[0].arrival.time)} | _starts(soon)
