"""Files that releases stored. They are never made again: every later version must read them."""

import json
import pickle
import platform
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from autotune import Tuner
from autotune.catalog import recorded_runners
from bench_moe import cli as bench
from moe_gemm import Linear, NVFP4Tensor, SwiGLU
from moe_gemm.backends.cutedsl.kernels.specs import CombineSpec
from moe_gemm.backends.triton.kernels import specs as triton_specs
from moe_gemm.cli import main as cli
from moe_gemm.formats.registry import format_of
from moe_gemm.jit import cache as kernel_cache
from moe_gemm.jit.naming import file_name
from moe_gemm.ops.moe import Problem
from moe_gemm.settings import read_settings
from moe_gemm.tuning.catalog import MoECatalog
from moe_gemm.tuning.expert_counts import ExpertCounts
from moe_gemm.verify import first_use
from moe_gemm.verify.subjects import subjects_of
from tests.support.sample_modules import BUILDERS, QUANTIZERS, output_of
from tests.support.scripted import read_csv

LOOP = Path(__file__).parent / "samples" / "loop"
RELEASE = Path(__file__).parent / "samples" / "0.1.0"


def test_a_stored_table_serves_its_recorded_shapes(capsys):
    table, recorded = str(LOOP / "format2.csv"), str(LOOP / "recorded")
    assert cli.main(["audit", table, "--against", recorded, "--no-timing"]) == 0
    assert "12 of 12 recorded shapes (100%)" in capsys.readouterr().out


def test_a_table_for_a_gpu_is_served(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("MOE_GEMM_TABLES", str(RELEASE / "h100.csv"))
    monkeypatch.setattr("moe_gemm.settings.SHIPPED_TABLES", tmp_path)  # fresher rows would win
    flags = "--model deepseek_r1 --world_size 4 --num_tokens 4 4096 --device H100 --json"
    assert cli.main(["explain", *flags.split()]) == 0
    reports = json.loads(capsys.readouterr().out)
    assert [r[op]["source"] for r in reports for op in ("layer", "fc1", "fc2")] == ["table"] * 6
    assert cli.main(["audit", str(RELEASE / "h100.csv"), "--no-timing"]) == 0


def test_rows_for_removed_layouts_fail_no_command_and_a_fix_drops_only_them(capsys, tmp_path):
    table = Path(shutil.copy(RELEASE / "removed_layouts.csv", tmp_path))
    kept = [row for row in read_csv(table) if not row["layout"].startswith("t16_")]
    assert len(recorded_runners(MoECatalog(), [table], Tuner(table))) == len(kept) == 12
    assert "Left out: 4 shapes" in capsys.readouterr().out

    assert cli.main(["audit", str(table), "--no-timing"]) == 0
    assert capsys.readouterr().out.count("warning: obsolete") == 4
    assert cli.main(["audit", str(table), "--no-timing", "--fix"]) == 0
    assert sorted(row["us"] for row in read_csv(table)) == sorted(row["us"] for row in kept)


def test_stored_expert_counts_are_read():
    batch = ExpertCounts([LOOP / "recorded"]).typical(num_experts=8, top_k=2, tokens=20)
    assert (batch.tokens, sum(batch.counts)) == (20, 40)


@pytest.mark.parametrize("name", BUILDERS)
def test_a_state_loads_gives_its_output_and_is_saved_again_alike(name):
    stored, module = torch.load(RELEASE / "states" / f"{name}.pt"), BUILDERS[name]()
    module.load_state_dict(stored["state"])
    error = (output_of(module) - stored["output"]).float().norm() / stored["output"].float().norm()
    assert error <= 0.006
    saved = module.state_dict()
    for key, tensor in stored["state"].items():
        assert saved[key].dtype == tensor.dtype and torch.equal(saved[key].float(), tensor.float())


@pytest.mark.parametrize(
    ("name", "load"),
    [("nvfp4.pickle", pickle.load), ("nvfp4.pt", lambda f: torch.load(f, weights_only=False))],
    ids=["pickle", "torch.save"],
)
def test_a_pickled_tensor_has_its_values(name, load):
    with (RELEASE / name).open("rb") as file:
        tensor, values = load(file)
    assert type(tensor) is NVFP4Tensor
    assert torch.equal(tensor.dequantize(), values)
    assert torch.equal(tensor[1:].dequantize(), values[1:])


@pytest.mark.parametrize("suffix", ["pickle", "pt"])
@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_pickled_fp8_or_mxfp4_tensor_has_its_values_and_makes_a_module(name, suffix):
    load = pickle.load if suffix == "pickle" else partial(torch.load, weights_only=False)
    with (RELEASE / "tensors" / f"{name}.{suffix}").open("rb") as file:
        tensor, values = load(file)
    assert format_of("tensor", tensor).name == name
    assert torch.equal(tensor.dequantize(), values)
    assert torch.equal(tensor[1:].dequantize(), values[1:])
    x = torch.eye(values.shape[-1], dtype=torch.bfloat16)
    assert (Linear(tensor[1])(x) - values[1].T).norm() <= 0.006 * values[1].norm()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the objects hold x86-64 code")
def test_a_kernel_object_is_sound_under_the_name_that_this_version_gives_it(tmp_path):
    pytest.importorskip("cutlass")
    cache = kernel_cache.KernelCache(tmp_path, "sm_90")
    shutil.copytree(RELEASE / "kernels", tmp_path / "kernels")
    for spec in (CombineSpec("float16"), triton_specs.combine_spec("bfloat16")):
        (stored,) = (tmp_path / "kernels").glob(f"{spec.name}-*")
        renamed = stored.rename(stored.with_name(file_name(spec, "sm_90")))
        assert cache.find(spec) == renamed


def test_a_record_of_the_first_use_check_names_its_fault(monkeypatch):
    problem, settings = Problem(256, 128, 8, 8, 2, "bfloat16", SwiGLU(), "w4a4"), read_settings()
    (subject,) = subjects_of(problem, "sm_100")
    path = first_use.record_path(subject, "sm_100", settings)
    path.parent.mkdir()
    shutil.copy(RELEASE / "verified.json", path)
    assert first_use._records(subject, "sm_100", settings) == {
        path: {("fc2", "n128_t128_x2"): "wrong result: relative error 0.5, above 0.006"}
    }


def fields_of(value, prefix=""):
    if isinstance(value, list):
        return {field for item in value for field in fields_of(item, prefix)}
    if not isinstance(value, dict) or prefix.endswith("versions"):
        return {prefix}
    return {field for key, item in value.items() for field in fields_of(item, f"{prefix}.{key}")}


def test_the_benchmark_writes_every_field_that_a_reader_of_its_format_knows(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    path = tmp_path / "out.json"
    assert bench.main(f"--model qwen3_30b --num_tokens 4 --iters 1 -q -o {path}".split()) == 0
    stored, new = (json.loads(file.read_text()) for file in (RELEASE / "benchmark.json", path))
    assert new["format"] == stored["format"]
    assert fields_of(stored) - fields_of(new) == set()
