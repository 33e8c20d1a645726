"""The figures of a run, as the tables and the plot of docs/performance.md."""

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
    ("Repair, median", "repair_median", "ms"),
    ("Repair, p99", "repair_p99", "ms"),
    ("CPU per node heartbeat", "heartbeat_cpu", "µs"),
    ("CPU per irrelevant Pod update", "pod_update_cpu", "µs"),
    ("Policy edit for 10 nodes, until the launchers exist", "edit", "ms"),
    ("… the subject's CPU time", "edit_cpu", "ms"),
    ("Peak memory, relist included", "peak_mib", "MiB"),
    ("Longest event-loop stall", "longest_stall", "ms"),
    ("CPU at rest, of one core", "rest_cpu", "%"),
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


def figures_table(runs):
    rows = [[title, *(_spelled(run.get(key), unit) for run in runs)] for title, key, unit in ROWS]
    return _table(["", *(f"{run['nodes']:,} nodes" for run in runs)], rows)


def goals_table(runs):
    """For the largest fleet, against the smallest and the one before it."""
    last, small, before = runs[-1], runs[0], runs[max(len(runs) - 2, 0)]

    def ratio(top, bottom):
        return None if top is None or not bottom else top / bottom

    dirtied = [last.get(f"{name}_dirtied") for name in ("heartbeat", "pod_update")]
    churn = last.get("churn_mib")
    goals = (
        ("Fill ÷ bare POST loop", ratio(last["fill"], last["bare_fill"]), 1.25, "times"),
        ("Extra creates", last["extra_creates"], 0, ""),
        (
            "Restart, less interpreter start-up, ÷ bare list",
            ratio(last["restart"] - last["interpreter"], last["bare_list"]),
            1.5,
            "times",
        ),
        ("Peak memory", last["peak_mib"], 200, "MiB"),
        (
            f"Median repair ÷ that at {small['nodes']} nodes",
            ratio(last["repair_median"], small["repair_median"]),
            1.5,
            "times",
        ),
        (
            f"p99 repair ÷ that at {small['nodes']} nodes",
            ratio(last["repair_p99"], small["repair_p99"]),
            1.5,
            "times",
        ),
        (
            "Requester's launcher ÷ bare POST",
            ratio(last["requester_wait"], last["bare_post"]),
            5,
            "times",
        ),
        ("Keys dirtied by irrelevant events", None if None in dirtied else sum(dirtied), 0, ""),
        ("CPU per heartbeat", last["heartbeat_cpu"], 200e-6, "µs"),
        ("CPU per irrelevant Pod update", last["pod_update_cpu"], 200e-6, "µs"),
        (
            f"Policy edit's time ÷ that at {before['nodes']} nodes",
            ratio(last["edit"], before["edit"]),
            1.5,
            "times",
        ),
        (
            f"Policy edit's CPU ÷ that at {before['nodes']} nodes",
            ratio(last["edit_cpu"], before["edit_cpu"]),
            1.5,
            "times",
        ),
        ("Longest stall", last["longest_stall"], 0.25, "ms"),
        ("Leases lost to load", last["leases_lost"], 0, ""),
        ("CPU at rest", last["rest_cpu"], 0.01, "%"),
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
            axes.plot(sizes, [run[key] * scale for run in runs], style, label=name)
        axes.set(title=title, xscale="log", xlabel="nodes")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.3)
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=110)
