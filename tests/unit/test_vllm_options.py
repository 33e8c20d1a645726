"""vLLM's options are read as its own parser reads them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controller.model.server_configs import decode_server_config
from controller.model.vllm_options import parse_vllm_options
from tests.unit.builders import encoded


def model(options):
    spec = {"launcherConfigName": "c", "modelServerConfig": {"options": options, "port": 8005}}
    return decode_server_config(encoded({"metadata": {"name": "m"}, "spec": spec}))


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ("--model m", 1),
        ("--data-parallel-size 2", 2),
        ("-tp 2 -pp=3 -dp 5 -pcp 7", 210),
        ("--tensor_parallel_size=2\n--data_parallel-size\t2", 4),
        ("--tensor-parallel 4 --pipeline=2", 8),
        ("-tp 8 --tensor-parallel-size 2", 2),
        ("-tp 2 --data-parallel-size-local 2 -dp 8", 4),
        ("-tp 2 -dp 8 --data-parallel-rank 0", 2),
        ("-tp 4 --decode-context-parallel-size 2 -dpp 1234", 4),
        ("-tp two -pp 0 -dp", 1),
        ("-tp " + "9" * 5000, 1),
    ],
)
def test_a_model_takes_all_the_gpus_that_vllm_would_use(options, gpus):
    assert model(options).gpus == gpus


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ("--gpu-memory-utilization 0.85", 0.85),
        ("--gpu_memory_utilization=.5 --gpu-memory-util=1", 1.0),
        *((f"--gpu-memory-utilization {bad}", 0) for bad in ("", "0", "85", "nan", "x")),
        ("", 0.92),
    ],
)
def test_the_share_of_gpu_memory_is_the_last_one_given_or_the_default(options, share):
    assert model(options).gpu_memory_utilization == share


@pytest.mark.parametrize(
    ("options", "sleeps"),
    [
        ("--model m --enable-prefix-caching --config-format hf", False),
        ("--enable-sleep-mode", True),
        ("--enable_sleep", True),
        ("--enable-sleep-mode --no-enable-sleep-mode", False),
        ("--no-enable-sleep-mode --enable-sleep-mode", True),
        ("--config /etc/vllm.yaml", True),
        ("--no-enable-sleep-mode --config /etc/vllm.yaml", False),
    ],
)
def test_sleep_mode_is_on_if_an_option_sets_it_or_a_file_could(options, sleeps):
    assert model(options).has_sleep_mode is sleeps


@given(st.lists(st.sampled_from(["-tp", "-dpl=", "--gpu", "--", "²"]) | st.text(max_size=4)))
def test_any_options_give_usable_values(words):
    options = parse_vllm_options(" ".join(words))
    assert options.gpus >= 1
    assert 0 <= options.gpu_memory_utilization <= 1
