"""Flags, variables and where credentials come from."""

import re

import pytest
from click.testing import CliRunner

from controller.cli.commands.explain import explain
from controller.cli.commands.plan import plan
from controller.cli.commands.rollout import rollout
from controller.cli.commands.run import ALL_FLAGS, run
from controller.cli.main import main
from tests.support.reference import ROOT


def parsed(*arguments, command=run):
    with command.make_context(command.name, list(arguments)) as context:
        return context.params


def test_the_go_populators_flags_keep_their_spelling_and_defaults():
    defaults = parsed()
    assert (defaults["metrics_port"], defaults["debug_port"]) == (8002, 8003)
    assert defaults["expectation_timeout"] == 5
    assert (defaults["stuck_scheduling_threshold"], defaults["stuck_starting_threshold"]) == (
        120,
        450,
    )
    for spelling in (["-v=5", "-n=a"], ["--v=5", "--namespace=a"], ["-v", "5", "-n", "a"]):
        assert (parsed(*spelling)["v"], parsed(*spelling)["namespace"]) == (5, ("a",))


def test_namespaces_add_up(monkeypatch):
    assert parsed("-n", "a", "-n=b,c", "--namespace=a")["namespace"] == ("a", "b", "c")
    monkeypatch.setenv("POPULATOR_NAMESPACE", "a, b")
    assert (parsed()["namespace"], parsed("-n", "c")["namespace"]) == (("a", "b"), ("c",))


@pytest.mark.parametrize(
    ("words", "on"),
    [
        (["-A"], True),
        (["--all-namespaces"], True),
        (["-A", "true"], True),
        (["-A", "false"], False),
    ],
)
def test_a_switch_leaves_the_argument_after_it_alone(words, on):
    explained, planned = (parsed(*words, "x", command=each) for each in (explain, plan))
    assert (explained["subject"], explained["all_namespaces"]) == ("x", on)
    assert (planned["more_files"], planned["all_namespaces"]) == (("x",), on)
    for command in rollout.commands.values():
        assert parsed(*words, "x", command=command)["config"] == "x"


def test_a_flag_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("POPULATOR_NODE_GRACE", "1h30m")
    monkeypatch.setenv("POPULATOR_LEADER_ELECT", "false")
    assert (parsed()["node_grace"], parsed()["leader_elect"]) == (5400, False)
    given = parsed("--node-grace=500ms", "--leader-elect")
    assert (given["node_grace"], given["leader_elect"]) == (0.5, True)


@pytest.mark.parametrize(
    "flag", [f for f in ALL_FLAGS if f.kind.metavar != "TEXT"], ids=lambda f: f.name
)
def test_a_bad_setting_exits_2_with_its_name_its_value_and_an_example_that_works(flag):
    for name, result in (
        (f"--{flag.name}", CliRunner().invoke(main, [f"--{flag.name}=No Good"])),
        (flag.variable, CliRunner().invoke(main, [], env={flag.variable: "No Good"})),
    ):
        assert result.exit_code == 2
        assert f'{name}: "No Good" is not' in result.stderr
        example = result.stderr.strip().rpartition(f"for example {name}=")[2]
        assert parsed(f"--{flag.name}={example}")[flag.field] is not None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--qps=nan"], "--qps"),
        (["--expectation-timeout=5"], "with a unit"),
        (["--renew-deadline=15s"], "is not shorter than --lease-duration"),
        (["status", "-n", "a", "-A"], "exclude each other"),
        (["--kubeconfig=/no/such/file", "status"], "/no/such/file does not exist"),
        (["plan", "--delete=pod/x"], "is not lcfg/NAME"),
        (["plan", "--prune"], "--prune needs the files"),
        (["explain", "lcfg/x"], "is not NODE, node/NAME, pod/NAME or isc/NAME"),
        (["stauts"], "No such command"),
    ],
)
def test_settings_that_cannot_work_are_refused(arguments, message):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_help_lists_every_command_and_flag():
    text = CliRunner().invoke(main, ["--help"]).stdout
    commands, _, flags = text.partition("Commands:")[2].partition("Options of run:")
    assert set(re.findall(r"^  (?:-\w, )?--([-\w]+)", flags, re.M)) == {x.name for x in ALL_FLAGS}
    modules = {path.stem for path in (ROOT / "controller/cli/commands").glob("[a-z]*.py")}
    assert set(re.findall(r"^  (\w+) ", commands, re.M)) == modules | {"demo"}
