"""Record, tune, audit and serve, with a whole block."""

import json
import warnings

import pytest
import torch

import autotune
from moe_gemm import MoEBlock, Router
from moe_gemm.cli import main as cli
from moe_gemm.ops.route import Routing
from tests.support.block_case import RandomBlock
from tests.support.cases import InFormat, Random, assert_all, run_python, uniform, uniform_inputs

SERVER = """
import json, sys
import torch
import autotune
from moe_gemm import FusedMoE, MoEBlock, Router, quantize_nvfp4, record_expert_counts
from moe_gemm.jit import cache as kernel_cache

def matrices(*experts):
    shapes = (128, 256), (128, 256), (256, 128)
    return [quantize_nvfp4(torch.randn(*experts, *s, device=sys.argv[1])) for s in shapes]

router = Router(torch.randn(8, 256, device=sys.argv[1]).bfloat16(), 2)
block = MoEBlock(router, FusedMoE(*matrices(8)), shared_experts=matrices())
for tokens in (3, 4, 20):
    x = torch.randn(tokens, 256, device=sys.argv[1]).bfloat16()
    assert block(x).isfinite().all()
    record_expert_counts(router(x)[0], num_experts=8)
print(json.dumps({**autotune.stats(), "compiled": kernel_cache.counts["compiled"]}))
"""


def shape_lines(folder):
    files = (path for path in folder.iterdir() if not path.name.startswith("expert_counts"))
    return sorted(line for path in files for line in path.read_text().splitlines()[1:])


def test_a_tuned_block_misses_nothing(device, tmp_path, capsys):
    recorded, table = tmp_path / "recorded", tmp_path / "table.csv"

    def serve(**variables):
        out = run_python("-c", SERVER, device, MOE_GEMM_RECORD_DIR=str(recorded), **variables)
        return json.loads(out)

    first, lines = serve(), shape_lines(recorded)
    # In two buckets: the layer and its GEMMs, the router, and the shared experts' two shapes.
    assert (first["hits"], len(lines), len(set(lines))) == (0, 12, 12)
    assert cli.main(["tune", str(recorded), "-o", str(table)]) == 0
    assert "Wins: " in capsys.readouterr().out
    assert ",recorded," in table.read_text()
    assert cli.main(["audit", str(table), "--against", str(recorded), "--no-timing"]) == 0
    assert "12 of 12 recorded shapes (100%)" in capsys.readouterr().out

    second = serve(MOE_GEMM_TABLES=str(table), MOE_GEMM_STRICT="1")
    assert (second["hits"], second["misses"], second["compiled"]) == (first["misses"], 0, 0)
    assert shape_lines(recorded) == lines


@pytest.mark.skipif(torch.cuda.is_available(), reason="the flags tune for the GPU, if there is one")
def test_tuning_by_flags_gives_the_keys_that_a_layer_looks_up(cache_dir):
    sizes = "--hidden_size 256 --intermediate_size 128 --num_experts 16 --top_k 2"
    assert cli.main(f"tune {sizes} --world_size 2 --num_tokens 2".split()) == 0
    layer = uniform("cpu", num_experts=16, expert_offset=8)
    for tokens in (1, 2):
        assert {part["source"] for part in layer.explain(tokens, 2).values()} == {"cache"}


def test_tune_needs_something_to_tune(capsys):
    assert cli.main(["tune"]) == 2
    assert "name recorded files" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="the flags tune for the GPU, if there is one")
def test_tuning_a_presets_block_leaves_no_miss(monkeypatch):
    sizes = "--hidden_size 256 --intermediate_size 128 --num_experts 8 --top_k 2"
    assert cli.main(f"tune --model qwen3_next_80b {sizes} --block --num_tokens 1".split()) == 0
    monkeypatch.setenv("MOE_GEMM_STRICT", "1")
    for shared in ("dense", "nvfp4"):
        case = RandomBlock("cpu", Routing(), "dense", gated=True)
        if shared == "nvfp4":
            case.dense = tuple(matrix[0] for matrix in case.shared.matrices)
        before = autotune.stats()
        case.block().warmup(1)
        assert autotune.stats()["misses"] == before["misses"]
        assert autotune.stats()["hits"] >= before["hits"] + 8


def test_a_tuning_call_disturbs_neither_weights_nor_inputs():
    layer, inputs = uniform("cpu"), uniform_inputs("cpu", 3)

    def contents():
        tensors = *layer.state_dict().values(), *inputs
        return [tensor.contiguous().view(torch.uint8).numpy().tobytes() for tensor in tensors]

    before, tuned = contents(), autotune.stats()["tuned"]
    with autotune.tuning():
        assert_all(layer(*inputs), 54)
    assert (contents(), autotune.stats()["tuned"]) == (before, tuned + 3)


@pytest.mark.parametrize(
    ("weights", "precision", "dtype"),
    [
        ("mxfp4", "w4a16", "float16"),
        ("mxfp4", "w4a8", "bfloat16"),
        ("nvfp4", "w4a8", "bfloat16"),
        ("fp8", "w8a8", "bfloat16"),
        ("fp8_channel", "w8a16", "bfloat16"),
        ("fp8_tensor", "w8a8", "float16"),
    ],
)
def test_every_format_is_recorded_tuned_and_then_hit(
    device, weights, precision, dtype, tmp_path, monkeypatch, capsys
):
    recorded, table = tmp_path / "recorded", tmp_path / "table.csv"
    routed, shared = (InFormat(weights, device, count, 256, 160) for count in (4, 1))
    x = routed.inputs(3, dtype=getattr(torch, dtype))[0]

    def serve():
        dense, before = tuple(matrix[0] for matrix in shared.matrices), autotune.stats()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "FusedMoE falls back to the triton backend")
            layer = routed.layer(precision=precision)
        assert MoEBlock(Router(x[[0, 1, 2, 0]], 2), layer, shared_experts=dense)(x).isfinite().all()
        return [autotune.stats()[name] - before[name] for name in ("hits", "misses")]

    monkeypatch.setenv("MOE_GEMM_RECORD_DIR", str(recorded))
    assert serve() == [0, 7]
    assert cli.main(["tune", str(recorded), "-o", str(table)]) == 0
    assert cli.main(["audit", str(table), "--against", str(recorded), "--no-timing"]) == 0
    assert "6 of 6 recorded shapes (100%)" in capsys.readouterr().out
    monkeypatch.setenv("MOE_GEMM_TABLES", str(table))
    monkeypatch.setenv("MOE_GEMM_STRICT", "1")
    assert serve() == [7, 0]
    with pytest.raises(RuntimeError, match="no tuned row"):
        Random(device, 4, 256, 160).layer()(x, *routed.inputs(3)[1:])


@pytest.mark.skipif(torch.cuda.is_available(), reason="the flags tune for the GPU, if there is one")
@pytest.mark.parametrize("weights", ["mxfp4", "fp8"])
def test_tuning_a_block_by_flags_covers_its_format(weights, monkeypatch):
    sizes = "--hidden_size 256 --intermediate_size 256 --num_experts 4 --top_k 2 --num_tokens 1"
    assert cli.main(f"tune --model deepseek_v3 {sizes} --block --weights {weights}".split()) == 0
    monkeypatch.setenv("MOE_GEMM_STRICT", "1")
    routed, shared = (InFormat(weights, "cpu", count, 256, 256) for count in (4, 1))
    x, dense = routed.inputs(4)[0], tuple(matrix[0] for matrix in shared.matrices)
    assert MoEBlock(Router(x, 2), routed.layer(), shared_experts=dense)(x[:1]).isfinite().all()
