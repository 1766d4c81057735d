"""A table that was tuned from a model's config.json alone serves every call of vLLM's ranks."""

import shutil

import pytest

from moe_gemm.cli.main import main
from tests.support.vllm.models import EXPORTS, NEW_TOKENS, expected_tokens
from tests.support.vllm.server import OPTIONS, generate, start


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        # Its shards are padded, and it has biases and an activation of its own.
        ("gpt_oss_mxfp4", "TP"),
        ("qwen3_modelopt", "EP"),
    ],
)
def test_two_ranks_find_every_key(server, tmp_path, monkeypatch, name, mode):
    expected = expected_tokens(EXPORTS / name)
    config = shutil.copy(EXPORTS / name / "config.json", tmp_path)
    table, misses = tmp_path / "table.csv", tmp_path / "misses"
    flags = (
        f"--parallel_mode {mode} --world_size 2 --num_tokens {OPTIONS['max_num_batched_tokens']}"
    )
    assert main(["tune", "--model", str(config), *flags.split(), "-o", str(table)]) == 0
    monkeypatch.setenv("MOE_GEMM_TABLES", str(table))
    monkeypatch.setenv("MOE_GEMM_RECORD_DIR", str(misses))
    server.call(start, EXPORTS / name, tensor_parallel_size=2, enable_expert_parallel=mode == "EP")
    assert server.take_log().count("6 of 6 batch sizes are tuned") == 2
    assert server.call(generate, expected.prompts, NEW_TOKENS) == expected.tokens
    assert not list(misses.glob("*.csv"))
