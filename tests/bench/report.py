"""The figures of a run, as tables and a plot."""

import math
from itertools import pairwise
from statistics import median

ROWS = (
    ("Fill from empty, start-up included", "fill", "s"),
    ("… until the first create", "fill_first_create", "s"),
    ("… the subject's CPU time", "fill_cpu", "s"),
    ("… a bare POST loop", "bare_fill", "s"),
    ("… CPU withheld by the hypervisor, during the fill", "fill_stolen", "%"),
    ("… the same, during the loop", "bare_fill_stolen", "%"),
    ("Extra creates", "extra_creates", ""),
    ("A requester's launcher during the fill, median", "requester_wait", "ms"),
    ("… a bare POST at the same moments", "bare_post", "ms"),
    ("Restart until 20 missing launchers are back", "restart", "s"),
    ("… a bare paged list", "bare_list", "s"),
    ("… interpreter start-up", "interpreter", "s"),
    ("… the same, importing kubernetes-asyncio", "client_import", "s"),
    ("SIGTERM until the standby's first create", "handover", "ms"),
    ("Taking a killed leader's Lease, until 20 missing launchers are back", "takeover", "ms"),
    ("Repair, median", "repair_median", "ms"),
    ("Repair, p99", "repair_p99", "ms"),
    ("CPU per node heartbeat", "heartbeat_cpu", "µs"),
    ("CPU per irrelevant Pod update", "pod_update_cpu", "µs"),
    ("Policy edit for 10 nodes, until the launchers exist", "edit", "ms"),
    ("… the subject's CPU time", "edit_cpu", "ms"),
    ("Peak memory, relist included", "peak_mib", "MiB"),
    ("Peak memory with every feature on", "all_features_mib", "MiB"),
    ("… its longest stall", "all_features_stall", "ms"),
    ("… staged Pods in it", "staged_pods", ""),
    ("Taking over sleepers of 1,000 models, until all are counted", "sleepers_start", "s"),
    ("… peak memory, relist included", "sleepers_mib", "MiB"),
    ("… longest stall", "sleepers_stall", "ms"),
    ("Longest event-loop stall", "longest_stall", "ms"),
    ("CPU at rest, of one core", "rest_cpu", "%"),
    ("The command `--help`", "help", "ms"),
    ("The command `status`", "status", "ms"),
)
SCALE = {"ms": 1e3, "µs": 1e6, "%": 100}


def _spelled(value, unit):
    if value is None:
        return "n/a"
    scaled = value * SCALE.get(unit, 1)
    return f"{scaled:.0f} {unit}".strip() if scaled >= 100 or not unit else f"{scaled:.3g} {unit}"


def _table(header, rows):
    return "\n".join(
        "| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)
    )


def _values(rounds, key):
    """One for each round. If only one round has the figure, then each of its repeats."""
    having = [run for run in rounds if run.get(key) is not None]
    repeats = having[0].get(f"{key}_each") if len(having) == 1 else None
    return repeats or [run[key] for run in having]


def _ratio(top, bottom):
    return None if top is None or not bottom else top / bottom


def _with_range(values, unit):
    if not values:
        return "n/a"
    low, middle, high = (_spelled(pick(values), unit) for pick in (min, median, max))
    return f"{middle} ({low} to {high})"


def medians(rounds):
    """One run that stands for several. A series, such as memory under churn, is the last one's."""
    numbers = {key for run in rounds for key, v in run.items() if isinstance(v, int | float)}
    return rounds[-1] | {key: median(_values(rounds, key)) for key in numbers - {"nodes"}}


def comparison_table(sides):
    """The rounds at one size, by side. With two sides, the ratio is the first over the second."""
    first, *others = sides
    rows = []
    for title, key, unit in ROWS:
        series = [_values(rounds, key) for rounds in sides.values()]
        if any(series):
            top, *bottoms = (median(values) if values else None for values in series)
            ratios = (_ratio(top, bottom) for bottom in bottoms)
            cells = [_with_range(values, unit) for values in series]
            rows.append([title, *cells, *("n/a" if r is None else f"{r:.2f}" for r in ratios)])
    corner = f"{sides[first][0]['nodes']:,} nodes: median (range) of {len(sides[first])}"
    return _table([corner, *sides, *(f"{first} ÷ {other}" for other in others)], rows)


def growth_table(figures, sizes):
    """The rounds at each size, and how the median grows from each size to the next."""
    counts = [f"{rounds[0]['nodes']:,}" for rounds in sizes]
    rows = []
    for title, key, unit in figures:
        series = [_values(rounds, key) for rounds in sizes]
        growth = (f"{median(after) / median(before):.2f}" for before, after in pairwise(series))
        rows.append([title, *(_with_range(values, unit) for values in series), *growth])
    ratios = (f"{after} ÷ {before}" for before, after in pairwise(counts))
    return _table(["", *(f"{each} nodes" for each in counts), *ratios], rows)


def figures_table(runs):
    rows = [[title, *(_spelled(run.get(key), unit) for run in runs)] for title, key, unit in ROWS]
    return _table(["", *(f"{run['nodes']:,} nodes" for run in runs)], rows)


def goals_table(runs):
    """For the largest fleet, against the smallest and the one before it."""
    last, small, before = runs[-1], runs[0], runs[max(len(runs) - 2, 0)]
    dirtied = [last.get(f"{name}_dirtied") for name in ("heartbeat", "pod_update")]
    restart = last["restart"] - last["interpreter"] if "restart" in last else None
    churn = last.get("churn_mib")
    goals = (
        ("Fill ÷ bare POST loop", _ratio(last.get("fill"), last.get("bare_fill")), 1.25, "times"),
        ("Extra creates", last.get("extra_creates"), 0, ""),
        (
            "Restart, less interpreter start-up, ÷ bare list",
            _ratio(restart, last.get("bare_list")),
            1.5,
            "times",
        ),
        ("Peak memory", last.get("peak_mib"), 200, "MiB"),
        ("Peak memory with every feature on", last.get("all_features_mib"), 200, "MiB"),
        ("Longest stall with every feature on", last.get("all_features_stall"), 0.25, "ms"),
        ("Peak memory with 1,000 models", last.get("sleepers_mib"), 256, "MiB"),
        ("Longest stall with 1,000 models", last.get("sleepers_stall"), 0.25, "ms"),
        ("Takeover ÷ restart", _ratio(last.get("takeover"), last.get("restart")), 0.1, "times"),
        (
            f"Median repair ÷ that at {small['nodes']} nodes",
            _ratio(last.get("repair_median"), small.get("repair_median")),
            1.5,
            "times",
        ),
        (
            f"p99 repair ÷ that at {small['nodes']} nodes",
            _ratio(last.get("repair_p99"), small.get("repair_p99")),
            1.5,
            "times",
        ),
        (
            "Requester's launcher ÷ bare POST",
            _ratio(last.get("requester_wait"), last.get("bare_post")),
            5,
            "times",
        ),
        ("Keys dirtied by irrelevant events", None if None in dirtied else sum(dirtied), 0, ""),
        ("CPU per heartbeat", last.get("heartbeat_cpu"), 200e-6, "µs"),
        ("CPU per irrelevant Pod update", last.get("pod_update_cpu"), 200e-6, "µs"),
        (
            f"Policy edit's time ÷ that at {before['nodes']} nodes",
            _ratio(last.get("edit"), before.get("edit")),
            1.5,
            "times",
        ),
        (
            f"Policy edit's CPU ÷ that at {before['nodes']} nodes",
            _ratio(last.get("edit_cpu"), before.get("edit_cpu")),
            1.5,
            "times",
        ),
        ("Longest stall", last.get("longest_stall"), 0.25, "ms"),
        ("Leases lost to load", last.get("leases_lost"), 0, ""),
        ("CPU at rest", last.get("rest_cpu"), 0.01, "%"),
        ("Memory growth under churn", churn and churn[-1] / churn[0] - 1, 0.02, "%"),
    )
    rows = [
        [
            title,
            _spelled(value, unit),
            _spelled(most, unit),
            "n/a" if value is None else "yes" if value <= most else "**no**",
        ]
        for title, value, most, unit in goals
    ]
    return _table([f"At {last['nodes']:,} nodes", "Measured", "Goal: at most", "Met"], rows)


def plot(runs, path):
    from matplotlib.figure import Figure

    panels = (
        ("Fill (s)", 1, {"fill": "controller", "bare_fill": "bare POST loop"}),
        ("Restart until repaired (s)", 1, {"restart": "controller", "bare_list": "bare list"}),
        ("Repair (ms)", 1e3, {"repair_median": "median", "repair_p99": "p99"}),
        ("Peak memory (MiB)", 1, {"peak_mib": "controller"}),
    )
    figure, sizes = Figure(figsize=(11, 2.9), layout="constrained"), [run["nodes"] for run in runs]
    for axes, (title, scale, lines) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        for (key, name), style in zip(lines.items(), ("o-", "s--"), strict=False):
            axes.plot(sizes, [run.get(key, math.nan) * scale for run in runs], style, label=name)
        axes.set(title=title, xscale="log", xlabel="nodes")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.3)
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=110)
