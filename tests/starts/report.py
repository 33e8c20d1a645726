"""The runs' figures as Markdown tables and a plot. Each row is over all of its seeds."""

import json
from collections import Counter, defaultdict
from statistics import fmean

from tests.starts.cases import FLEETS, MODES, SCENARIOS, STEADY, Case
from tests.starts.loads import LOADS
from tests.starts.run import REST_SECONDS

SLOWEST_START_SECONDS = 1.0
"""Above this, requesters hold their GPUs so much longer that the load is another load."""


def merged(paths):
    """Of two runs of one case, the one in the later file counts."""
    runs = (run for path in paths for run in json.loads(path.read_text()))
    return list({_case(run): run for run in runs}.values())


def markdown(runs):
    steady = _grouped([run for run in runs if run["scenario"] == STEADY])
    rollouts = _grouped([run for run in runs if run["scenario"] != STEADY])
    sections = {
        "Starts": _table(_key(group) | _starts(group) for group in steady),
        "Causes of misses, as shares of all starts": _causes(steady),
        "Our patches": _table(_key(group) | _patches(group) for group in steady),
        "Rollouts": _table(_rollout(group) for group in rollouts),
        "Pace": _pace(runs),
        "Key": _legend(runs),
    }
    return "\n\n".join(f"## {title}\n\n{text}" for title, text in sections.items() if text)


def plot(runs, path):
    from matplotlib.figure import Figure

    groups = _grouped([run for run in runs if run["scenario"] == STEADY])
    places = list(dict.fromkeys((group[0]["load"], group[0]["fleet"]) for group in groups))
    figure = Figure(figsize=(max(7, len(places) * 0.85), 4), layout="constrained")
    axes = figure.subplots()
    colours = ("#9aa0a6", "#1c7ed6", "#e8890c", "#d9480f")
    for steering, shift, colour in zip(MODES, (-0.33, -0.11, 0.11, 0.33), colours, strict=True):
        own = [group for group in groups if group[0]["steering"] == steering]
        if not own:
            continue
        across = [places.index((group[0]["load"], group[0]["fleet"])) + shift for group in own]
        shares = [[100 * _share([run], "hot") for run in group] for group in own]
        name = f"Steering {steering}" if steering in ("off", "on") else f"Spares: {steering}"
        bars = axes.bar(across, list(map(fmean, shares)), 0.22, color=colour, label=name)
        axes.bar_label(bars, fmt="%.0f", label_type="center", color="white", fontsize=8)
        axes.vlines(across, list(map(min, shares)), list(map(max, shares)), color="black")
    axes.set_xticks(range(len(places)), [f"{fleet}\n{load}" for load, fleet in places])
    axes.set(ylim=(0, 115), ylabel="Hot starts (%)", xlabel="Fleet and load")
    axes.set_title("Hot starts with a simulated binder: mean and range over seeds")
    axes.legend(frameon=False, ncols=4, loc="upper center")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)


def _grouped(runs):
    groups = defaultdict(list)
    for run in runs:
        place = (
            list(SCENARIOS).index(run["scenario"]),
            list(LOADS).index(run["load"]),
            list(FLEETS).index(run["fleet"]),
            list(MODES).index(run["steering"]),
        )
        groups[place].append(run)
    return [groups[place] for place in sorted(groups)]


def _key(group):
    run = group[0]
    return {"Load": run["load"], "Fleet": run["fleet"], "Steering": run["steering"]}


def _starts(group):
    hot = [_share([run], "hot") for run in group]
    simulated = [run["simulated"] for run in group if run["simulated"] is not None]
    return {
        "Hot": f"{_share(group, 'hot'):.1%}",
        "Hot, by seed": f"{100 * min(hot):.0f} to {max(hot):.0%}",
        "Simulated": f"{fmean(simulated):.1%}" if simulated else "",
        "Clashes": sum(len(run["clashes"]) for run in group),
        "Warm": f"{_share(group, 'warm'):.1%}",
        "Cold": f"{_share(group, 'cold'):.1%}",
        "Failed": sum(run["paths"].get("failed", 0) for run in group),
        "Out of memory": sum(run["launchers_lost"] for run in group),
        "Waited for a boot": f"{_per_start(group, lambda run: run['waited_for_boot']):.1%}",
        "Idle launchers": f"{fmean(run['idle_launchers'] for run in group):.1f}",
    }


def _causes(groups):
    known = [group for group in groups if all(run["causes"] is not None for run in group)]
    if groups and not known:
        return "The controller exported none."
    counts = [sum((Counter(run["causes"]) for run in group), Counter()) for group in known]
    causes = [cause for cause, _ in sum(counts, Counter()).most_common()]
    return _table(
        _key(group) | {cause: f"{count[cause] / _total_starts(group):.1%}" for cause in causes}
        for group, count in zip(known, counts, strict=True)
    )


def _patches(group):
    row = {}
    for title, resource in (("Pod", "pods"), ("DeviceClass", "deviceclasses")):
        sent = sum(run["patches"].get(resource, 0) for run in group)
        row[f"{title}, a start"] = f"{sent / _total_starts(group):.2f}"
        row[f"{title}, at rest"] = sum(run["patches_at_rest"].get(resource, 0) for run in group)
    conflicts = _per_start(group, lambda run: run["binder_conflicts"])
    return row | {"Binder's conflicts, a start": f"{conflicts:.2f}"}


def _rollout(group):
    def by_seed(figure):
        return ", ".join(str(figure(run)) for run in group)

    edited = "edited_at" in group[0]
    return {
        "Scenario": group[0]["scenario"],
        **_key(group),
        "Waited for a boot": f"{_per_start(group, lambda run: run['waited_for_boot']):.1%}",
        "The same, by seed": by_seed(lambda run: run["waited_for_boot"]),
        "Cold": f"{_share(group, 'cold'):.1%}",
        "Hot": f"{_share(group, 'hot'):.1%}",
        "Failed": sum(run["paths"].get("failed", 0) for run in group),
        "Edited at (s)": by_seed(lambda run: round(run["edited_at"])) if edited else "",
        "New launchers Ready then": by_seed(lambda run: run["ready_at_edit"]) if edited else "",
    }


def _pace(runs):
    if not runs:
        return ""
    lines = [
        "In the slowest run, 95% of requesters were created within "
        f"{max(run['arrival_lateness_p95'] for run in runs):.2f} s of their time, and 95% of those "
        "with a Ready launcher were served within "
        f"{max(run['start_delay_p95'] for run in runs):.2f} s of it."
    ]
    for run in runs:
        case = _case(run)
        if run["start_delay_p95"] > SLOWEST_START_SECONDS:
            lines.append(
                f"- **The machine did not keep up** ({case}): {run['start_delay_p95']:.1f} s. "
                "Lower `--parallel`."
            )
        if run.get("fully_staged") is False:
            lines.append(f"- **Staging was not complete** at the edit ({case}).")
    return "\n".join(lines)


def _legend(runs):
    meanings = {
        "fleet": {name: fleet.description for name, fleet in FLEETS.items()},
        "load": {name: load.description for name, load in LOADS.items()},
        "steering": MODES,
        "scenario": SCENARIOS,
    }
    lines = [
        f"{field.capitalize()} `{name}`: {meaning}."
        for field, by_name in meanings.items()
        for name, meaning in by_name.items()
        if any(run[field] == name for run in runs)
    ]
    lines += [
        "Hot, warm and cold are as FMA counts: cold only if its binder created the launcher.",
        "A start failed if a load or a wake for it found its GPU too full. It is then not hot.",
        "Out of memory counts the launchers that were killed at their limit, or evicted.",
        "Nodes have 1.5 TiB, a sleeper takes 31 GiB, and `--gpu-memory-utilization` is 0.85.",
        "A start waited for a boot if its launcher was not Ready when the requester was scheduled.",
        f"Patches include refused ones. Those at rest are over {REST_SECONDS} s of each run.",
        "The control plane and the controller are real. The kubelet and FMA are simulated.",
    ]
    return "\n".join(f"- {line}" for line in lines) if runs else ""


def _case(run):
    return Case(*(run[field] for field in Case._fields))


def _share(group, path):
    return _per_start(group, lambda run: run["paths"].get(path, 0))


def _per_start(group, figure):
    return sum(map(figure, group)) / _total_starts(group)


def _total_starts(group):
    return sum(run["starts"] for run in group)


def _table(rows):
    if not (rows := list(rows)):
        return ""
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
