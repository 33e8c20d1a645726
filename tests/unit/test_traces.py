"""Traces as other tools export them."""

import csv
import io
import json
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

from controller.cli.files.traces import read_trace, requests
from controller.cli.main import main
from controller.model.fields import InvalidError
from controller.reporting.starts import ENDED, STARTED

AT = 1772438400  # 2026-03-02T08:00:00Z
MODELS = "manifests/examples/sizing/models.yaml"


@pytest.fixture
def read(tmp_path):
    def read(text, idle_timeout=None, **columns):
        (path := tmp_path / "trace").write_text(text)
        rows = read_trace(str(path), columns, idle_timeout)
        return sorted((round(x.time - AT, 3), x.model, round(x.duration, 3)) for x in rows)

    return read


def table(*rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Timestamp,model_name,Elapsed time", f"{AT}000,chat,00:05:00"),
        ("start_time,Model Name,duration_seconds", f"{AT}000000,chat,300"),
        ("startedAt,deployment,durationMs", f"{AT}000000000,chat,300000"),
        ("Start (UTC),model,Elapsed time (min)", "2026/03/02 08:00,chat,5"),
        ("time_ms,model,duration_in_hours", f"{AT}000,chat,5 Mins"),
        ("time,model,duration", '"Mar 2, 2026 8:00 AM",chat,PT5M'),
        ("time,model,duration", '"Mon, 02 Mar 2026 09:00:00 GMT+0100",chat,4 min 60 sec'),
        ("time,model,duration", "2026-03-02 09:00:00 +0100 CET,chat,0 days 00:05:00"),
        ("time,model,duration", f"{AT},chat,3.00E+02"),
        ("time,model,duration_ms", f'{AT},chat,"300,000.0"'),
        ("start,model,End time", f"{AT},chat,2026-03-02T08:05:00Z"),
        ("time,timestamp,model,duration,end,stop", f"{AT},1,chat,300,2,3"),
        ("Start time,March\ntime,model,duration", f"{AT},chat,300"),
    ],
)
def test_the_usual_spellings_give_the_same_start(read, header, row):
    assert read(f"{header}\n{row}\n") == [(0, "chat", 300)]


@pytest.mark.parametrize("date", ["13.03.2026 08:00", "3/13/2026 8:00:00 am"])
def test_a_date_with_one_reading_is_read(read, date):
    assert read(f"time,model,duration\n{date},chat,300") == [(11 * 86400, "chat", 300)]


def test_other_columns_are_named_and_keep_their_units(read):
    text = f"Began,Service,model,took_ms,namespace\n{AT},chat,other,90000,team\n"
    named = {"time": "began", "model": "Service", "duration": "took_ms"}
    assert read(text, **named) == [(0, "team/chat", 90)]
    with pytest.raises(InvalidError, match='row 1 has no column "Took"'):
        read(text, **named | {"duration": "Took"})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        *(
            (f"time,model,duration\n{time},chat,90", "row 2: time")
            for time in (
                "13/03/26 08:00",
                "02.03.2026 08:00",
                "08:00:00",
                "March 2026",
                "Mar 2 08:00",
                "2026-03-02 08:00 CST",
                "46083.33333",
                "202603020800",
                "1.77244E+12",
            )
        ),
        *(
            (f"time,model,duration\n{AT},chat,{duration}", "row 2: duration")
            for duration in ("5:00", "5 months", '"1,500 s"', "1.2.3 s", "-00:05:00", "400d")
        ),
        (f"time,model,end\n{AT},chat,{AT - 1}", "row 2: end.*before its start"),
        (f"time,model,end\n{AT},chat,{AT * 2}", "row 2 lasts for more than a year"),
        (f"time;model;duration\n{AT};chat;12.000", "row 2: duration.*thousands"),
        ("timestamp,start_time,model,duration\n1,2,chat,90", "--trace-columns time=NAME"),
        ("time,service,duration\n1,chat,90", "--trace-columns model=NAME"),
        ("time,service,took\n1,chat,90", 'row 2: "service".*--trace-columns model=NAME'),
        ("time,chat\n0,1\n60,1.5", 'row 3: "chat": "1.5" is not a whole number'),
        ("time,chat,chat\n0,1,2\n60,1,1", 'row 2: "chat" has two counts'),
        ("time,model,duration,gpus\n0,chat", "row 2: its duration is empty"),
        ("time,chat\n0,1", "all of one moment"),
        ("time,model,replicas\n0,a,1\n7,a,2\n500,a,1\n900,a,0", "not at a regular step"),
        ('{"status": "error", "error": "too many points"}', "too many points"),
        ('{"data": {"result": [{"metric": {}, "value": [1, "1"]}]}}', "query_range"),
        ('[{"metric": {"a": "x", "b": "y"}, "values": []}]', "series 1.*model=LABEL"),
        ('[{"metric": {"a": "x"}, "values": [[1, "NaN"]]}]', 'series 1: at 1: "NaN"'),
        (f"ok\n08:00 [info] {STARTED} pod=a/b", "line 2: it is not of --log-format=json"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_place(read, text, words):
    with pytest.raises(InvalidError, match=words):
        read(text)


COUNTS = {"chat": [1, 3, 2, 0, 1], "code": [None, 1, 1, None, None]}
STARTS = [(0, "chat", 180), (60, "chat", 60), (60, "chat", 120), (60, "code", 120)]
STARTS += [(240, "chat", 60)]
SAMPLES = [(AT + 60 * n, *counts) for n, counts in enumerate(zip(*COUNTS.values(), strict=True))]


def prometheus(label, **others):
    result = [
        {
            "metric": {label: model} | others,
            "values": [[AT + 60 * n, str(x)] for n, x in enumerate(counts) if x is not None],
        }
        for model, counts in COUNTS.items()
    ]
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})


def iso(time):
    return datetime.fromtimestamp(time, UTC).isoformat()


@pytest.mark.parametrize(
    "text",
    [
        prometheus("deployment", __name__="kube_deployment_spec_replicas", job="metrics"),
        prometheus("model", deployment="other"),
        prometheus("app"),
        table(["Time", *COUNTS], *((at * 1000, *rest) for at, *rest in SAMPLES)),
        "sep=,\n"
        + table(
            ["Time", *(f'replicas{{deployment="{x}", job="metrics"}}' for x in COUNTS)],
            *((iso(at)[:19].replace("T", " "), *rest) for at, *rest in reversed(SAMPLES)),
        ),
        table(
            ["Time", "deployment", "Value"],
            *((at, x, n) for at, *rest in SAMPLES for x, n in zip(COUNTS, rest, strict=True)),
        ),
    ],
    ids=range(6),
)
def test_replica_counts_become_starts(read, text):
    assert read(text) == STARTS


def test_a_series_keeps_its_namespace_and_its_label_can_be_named(read):
    text = prometheus("app", namespace="team", job="metrics")
    assert read(text, model="app") == [(at, f"team/{x}", life) for at, x, life in STARTS]


def test_a_gap_in_the_samples_ends_the_replicas_and_is_named(read, capsys):
    text = table(["Time", "chat"], *((AT + at, 1) for at in (0, 60, 120, 600)))
    assert read(text) == [(0, "chat", 180), (600, "chat", 60)]
    assert '"chat" has gaps' in capsys.readouterr().err


REQUESTS = [(AT + at, "chat", 2) for at in (*range(0, 100, 10), 1000)] + [(AT + 5, "code", 2)]


@pytest.mark.parametrize(
    ("text", "sign"),
    [
        (table(["time", "model", "duration"], *REQUESTS), "last 2s or less"),
        (table(["time", "model"], [AT, "chat"]), "columns time, model and duration"),
        (table(["time", "model", "duration", "input_tokens"], [AT, "chat", 99, 5]), "input_tokens"),
    ],
)
def test_requests_are_named_as_such(read, text, sign):
    with pytest.raises(InvalidError, match=f"a row for each request.*{sign}.*--idle-timeout=5m"):
        read(text)


def test_an_idle_timeout_turns_requests_into_starts(read, monkeypatch):
    text = table(["time", "model", "duration"], *reversed(REQUESTS), (AT + 1, "Chat", 200))
    assert read(text, 300) == [(0, "chat", 501), (5, "code", 302), (1000, "chat", 302)]
    assert len(read(text, 0)) == 13
    with pytest.raises(InvalidError, match="--idle-timeout is for a CSV"):
        read(prometheus("model"), 300)
    monkeypatch.setattr(requests, "_MOST_REQUESTS", 12)
    with pytest.raises(InvalidError, match="more than 12 requests"):
        read(text, 300)


def simulate(pytestconfig, text, *flags):
    words = ["simulate", "-f", str(pytestconfig.rootpath / MODELS), "--nodes=1x2", "-o", "json"]
    return CliRunner().invoke(main, [*words, *flags], text)


def test_the_flags_reach_the_reader(pytestconfig):
    text = table(["at", "model", "duration"], *REQUESTS)
    flags = ("--trace=-", "--trace-columns=time=at", "--idle-timeout=5m")
    assert json.loads(simulate(pytestconfig, text, *flags).stdout)["starts"] == 3
    assert "needs --trace" in simulate(pytestconfig, text, flags[2]).stderr
    assert "any of time, model" in simulate(pytestconfig, text, "--trace-columns=when=at").stderr


ENTRIES = [
    {"event": event, "pod": f"team/{pod}", "model": "chat", "timestamp": iso(AT + at)}
    for event, pod, at in (
        (STARTED, "a", 0),
        ("leading", "", 1),
        (STARTED, "b", 60),
        (ENDED, "a", 90),
    )
]
LINES = [json.dumps(each) for each in ENTRIES]
CLOUD = [
    {"jsonPayload": {x: each[x] for x in ("event", "pod", "model")}, "timestamp": each["timestamp"]}
    for each in reversed(ENTRIES)
]
STREAMS = [
    {"stream": each | {"pod": "populator-0"}, "values": [["1", json.dumps(each)]]}
    for each in ENTRIES
]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(f'2026-03-02T09:00:00+01:00 {{pod="populator-0"}} {x}' for x in LINES),
        "\n".join(json.dumps({"labels": {}, "line": x, "timestamp": iso(0)}) for x in LINES),
        json.dumps({"data": {"resultType": "streams", "result": STREAMS}}),
        json.dumps([{"line": x, "timestamp": "1", "fields": {}} for x in LINES], indent=2),
        table(["labels", "Time", "Line"], *(['{"app":"x"}', 1, x] for x in LINES)),
        json.dumps(CLOUD, indent=2),
        "\n".join(map(json.dumps, CLOUD)),
        json.dumps([{"textPayload": x, "timestamp": iso(0)} for x in LINES]),
        table(
            ["jsonPayload.event", "jsonPayload.pod", "jsonPayload.model", "timestamp"],
            *(each.values() for each in ENTRIES),
        ),
    ],
    ids=range(9),
)
def test_our_lines_are_found_in_the_exports_of_log_stores(read, text):
    assert read(text) == [(0, "team/chat", 90), (60, "team/chat", 30)]


def test_an_end_whose_start_was_cut_off_is_counted_aloud(read, capsys):
    assert read("\n".join(LINES[1:])) == [(60, "team/chat", 30)]
    assert "whose start is not in the log: 1" in capsys.readouterr().err


def test_a_model_is_named_in_any_case(pytestconfig):
    result = simulate(pytestconfig, "time,model,duration\n0,CHAT,90\n500,Chat,90", "--trace=-")
    assert [each["starts"] for each in json.loads(result.stdout)["models"]] == [2]
