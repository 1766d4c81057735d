"""What both plug-ins share, with no engine: which layers are taken, the log line, and tuning."""

import logging
import math
import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import autotune
from autotune import Device
from moe_gemm import FP8Tensor, SwiGLU, quantize_fp8
from moe_gemm.integrations.serving import kernels, schemes
from moe_gemm.integrations.serving.fine_blocks import FineBlocks
from moe_gemm.integrations.serving.layer_config import LayerConfig
from moe_gemm.integrations.serving.options import plugin_settings
from moe_gemm.integrations.serving.parameters import Rows
from moe_gemm.integrations.serving.startup_report import Calls, StartupReport, UnsupportedError

H100, B200 = Device("sm_90", "H100", 132), Device("sm_100", "B200", 148)
A100 = Device("sm_80", "A100", 108)
CONFIG = LayerConfig(
    name="model.layers.3.experts",
    scheme=schemes.BF16,
    rows=Rows.GATE_THEN_UP,
    activation=SwiGLU(),
    hidden_size=256,
    intermediate_size=128,
    local_experts=2,
    num_experts=2,
    dtype=torch.bfloat16,
    device=torch.device("cpu"),
    is_calibrated=False,
    has_biases=False,
)
CALIBRATED = replace(CONFIG, scheme=schemes.NVFP4_MODELOPT, is_calibrated=True)
CALLS = Calls(2, 1, torch.bfloat16)


def loaded_module(**values):
    shapes = {"w13_weight": (2, 256, 256), "w2_weight": (2, 256, 128)}
    values = values or {name: torch.randn(shape).bfloat16() / 16 for name, shape in shapes.items()}
    module = torch.nn.Module()
    for name, value in values.items():
        module.register_parameter(name, torch.nn.Parameter(value, requires_grad=False))
    return module


def start(layer):
    report = StartupReport("The engine", logging.getLogger(__name__))
    report.expect()
    report.warm_up(layer, "bf16", CALLS)


@pytest.fixture
def pretend(monkeypatch):
    monkeypatch.setattr(kernels, "known_faults", lambda *_: {})
    return lambda card: monkeypatch.setattr(Device, "of", lambda _: card)


@pytest.mark.parametrize(
    ("card", "config"),
    [(H100, CONFIG), (H100, replace(CONFIG, scheme=schemes.FP8_BLOCK)), (B200, CALIBRATED)],
)
def test_a_layer_is_taken_where_cutedsl_serves_it(pretend, card, config):
    pretend(card)
    assert config.unsupported() is None


@pytest.mark.parametrize("scheme", [schemes.BF16, schemes.FP8_BLOCK, schemes.MXFP4])
def test_triton_alone_takes_a_layer_only_on_request(pretend, monkeypatch, scheme):
    pretend(A100)
    config = replace(CONFIG, scheme=scheme)
    assert "MOE_GEMM_BACKEND=triton" in config.unsupported()
    monkeypatch.setenv("MOE_GEMM_BACKEND", "triton")
    assert config.unsupported() is None


def test_a_check_that_leaves_no_tactic_declines_the_layer(pretend, monkeypatch):
    class AllFailed(dict):
        def get(self, _):
            return "failed its check"

    pretend(B200)
    monkeypatch.setattr(kernels, "known_faults", lambda *_: AllFailed(any="failed its check"))
    assert CALIBRATED.unsupported() == "no tactic is left for it on sm_100 (failed its check)"


def test_weight_only_fp8_keeps_its_activations(monkeypatch):
    weights = SimpleNamespace(strategy="channel")
    for inputs, precision in (None, "w8a16"), (object(), "w8a8"):
        config = replace(CONFIG, scheme=schemes.fp8_compressed(weights, inputs))
        assert config.problem().precision == precision
    monkeypatch.setenv("MOE_GEMM_PRECISION", "w4a8")
    assert replace(CONFIG, scheme=schemes.fp8_compressed(weights, None)).precision == "w8a16"


def test_a_bad_scale_names_the_layer():
    codes = {"w13": (2, 256, 256), "w2": (2, 256, 128)}
    values = {f"{w}_weight": torch.zeros(s, dtype=torch.float8_e4m3fn) for w, s in codes.items()}
    values |= {f"{w}_weight_scale": torch.full((2, 256, 1), torch.nan) for w in codes}
    with pytest.raises(ValueError, match=r"cannot load model\.layers\.3\.experts: .* finite"):
        replace(CONFIG, scheme=schemes.FP8_CHANNEL).build(loaded_module(**values))


@pytest.mark.parametrize("name", ["BACKEND", "PRECISION", "QUANTIZE", "REQUIRE", "TUNE"])
def test_a_mistyped_variable_is_an_error(monkeypatch, name):
    monkeypatch.setenv(f"MOE_GEMM_{name}", "yes")
    with pytest.raises(ValueError, match=f"MOE_GEMM_{name} must be .* got 'yes'"):
        plugin_settings()


def test_requiring_the_layer_does_not_require_tuning(monkeypatch, caplog):
    monkeypatch.setenv("MOE_GEMM_REQUIRE", "1")
    with caplog.at_level(logging.INFO):
        start(CONFIG.build(loaded_module()))
    assert caplog.text.endswith("0 of 2 batch sizes are tuned.\n")
    with pytest.raises(UnsupportedError, match="no such thing"):
        StartupReport("The engine", logging.getLogger(__name__)).decline("it", "no such thing")


@pytest.mark.parametrize(("card", "is_timed"), [(H100, True), (B200, False)])
def test_the_line_says_where_the_kernels_were_never_timed(pretend, caplog, card, is_timed):
    layer = CONFIG.build(loaded_module())
    pretend(card)
    with caplog.at_level(logging.INFO):
        start(layer)
    assert (f"never been timed on {card.arch}" in caplog.text) != is_timed


def test_a_second_start_tunes_nothing(monkeypatch, caplog):
    monkeypatch.setenv("MOE_GEMM_TUNE", "1")
    tuned = [autotune.stats()["tuned"]]
    with caplog.at_level(logging.INFO):
        for _ in range(2):
            start(CONFIG.build(loaded_module()))
            tuned.append(autotune.stats()["tuned"])
    assert tuned[0] < tuned[1] == tuned[2]
    assert caplog.text.count("2 of 2 batch sizes are tuned") == 2


def test_a_rank_waits_for_the_one_that_tunes_until_it_dies(monkeypatch, cache_dir):
    monkeypatch.setenv("MOE_GEMM_TUNE", "1")
    program = (
        "import sys, filelock\nwith filelock.FileLock(sys.argv[1]): print(flush=True); input()"
    )
    command = [sys.executable, "-c", program, cache_dir / "tuning.lock"]
    rank = threading.Thread(target=start, args=[CONFIG.build(loaded_module())], daemon=True)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        rank.start()
        rank.join(0.5)
        has_waited = rank.is_alive() and not (cache_dir / "tuned.csv").exists()
        holder.kill()
    rank.join(60)
    assert has_waited
    assert (cache_dir / "tuned.csv").exists()


def test_the_line_says_what_padding_costs(monkeypatch, caplog):
    layer = CONFIG.build(loaded_module())
    padded = [*layer.expert_tensors(), torch.empty(3 << 29, dtype=torch.uint8, device="meta")]
    monkeypatch.setattr(layer, "expert_tensors", lambda: padded)
    with caplog.at_level(logging.INFO):
        start(layer)
    assert "Padding adds 1.5 GiB" in caplog.text


@pytest.mark.parametrize("channels", [32, 64, 192, 320])
def test_shards_that_share_a_block_keep_their_values(channels):
    whole = quantize_fp8(torch.randn(1, 256, 4 * channels) * torch.rand(4 * channels).cumsum(0))
    size = math.gcd(channels, 128)
    fine = whole.scales.repeat_interleave(128 // size, 1).repeat_interleave(128 // size, 2)
    shards = zip(whole.codes.chunk(4, 2), fine.chunk(4, 2), strict=True)
    for rank, (codes, scales) in enumerate(shards):
        blocks = FineBlocks.of_shard(size, channels, rank)
        joined = FP8Tensor(*blocks.join(codes, scales, 2))
        values = joined.dequantize().roll(blocks.head, 2)
        assert torch.equal(values, whole.dequantize().chunk(4, 2)[rank])
        assert torch.equal(blocks.restore(joined.codes, 2).float(), codes.float())


@pytest.mark.parametrize("channels", [96, 160])
def test_a_shard_may_have_only_one_partial_block(channels):
    assert FineBlocks.of_shard(32, channels, 0) is None
