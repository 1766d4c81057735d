"""The first-use check and `moe-gemm doctor`, on made-up GPUs whose worker runs no kernels."""

import json
import multiprocessing
import sys
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import autotune
from moe_gemm import FusedMoE, SwiGLU, TilePolicy
from moe_gemm.backends import registry
from moe_gemm.backends.cutedsl.kernels.specs import SPLIT_SLOTS
from moe_gemm.backends.cutedsl.pipeline import _slab_blocks
from moe_gemm.backends.scratch import max_tiles
from moe_gemm.backends.sm100.tactics import TILINGS
from moe_gemm.backends.triton.kernels import toolchain
from moe_gemm.cli import doctor
from moe_gemm.cli import main as cli
from moe_gemm.formats.geometry import cdiv
from moe_gemm.formats.nvfp4 import NVFP4
from moe_gemm.jit.cache import KernelCache
from moe_gemm.ops.moe import GEMMS, Problem
from moe_gemm.settings import read_settings
from moe_gemm.verify import cases, first_use, rounds, subjects, worker
from tests.support import planted_worker
from tests.support.cases import assert_all, uniform, uniform_inputs
from tests.support.forked import fork_workers

B200 = autotune.Device("sm_100", "NVIDIA B200", 148)
PROBLEM = Problem(256, 128, 8, 8, 2, "bfloat16", SwiGLU(), "w4a4")
LONG_K = replace(PROBLEM, hidden=2048, intermediate=2048)
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def blackwell(monkeypatch):
    monkeypatch.setattr(autotune.Device, "of", lambda _: B200)
    monkeypatch.setattr(KernelCache, "compile", lambda *_, **__: None)
    monkeypatch.setattr(first_use, "_known", {})


@pytest.fixture
def plant(blackwell, monkeypatch, tmp_path):
    """Returns a function that lists the processes which have started."""
    log = tmp_path / "started"
    log.touch()
    monkeypatch.setattr(doctor, "driver_version", lambda: "580.95.05")

    def plant(failures=None, fork=True):
        planted_worker.plant(monkeypatch, failures or {}, log)
        if fork:
            fork_workers(monkeypatch)
        return lambda: log.read_text().split()

    return plant


def build(**options):
    return uniform("cpu", precision="w4a4", input_scales=(1.0, 1.0), **options)


def build_with_long_k():
    weights = [NVFP4.blank((1, 2048, 2048), torch.zeros) for _ in range(3)]
    return FusedMoE(*weights, input_scales=(1.0, 1.0))


def rejected(layer, op):
    tactics = layer.explain(64, 2)[op]["rejected"]
    return {t["name"]: t["reason"] for t in tactics if "its check" in t["reason"]}


def records(cache_dir):
    return list(cache_dir.glob("verified/*.json"))


def names(op, part="", problem=LONG_K):
    return [str(t) for layout in TILINGS for t in layout.tactics(problem, op) if part in str(t)]


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_every_round_holds_every_tactic_that_its_sizes_allow():
    every_round = cases.rounds_for(PROBLEM, "sm_100")
    assert len({round_[0].problem.finalize for round_ in every_round}) == 3
    for index, round_ in enumerate(every_round):
        found = {name for case in round_ for name in case.names}
        problem = round_[0].problem
        if index < len(cases.SUMS):
            problem = replace(LONG_K, deterministic=problem.deterministic)
        assert found == {(op, name) for op in GEMMS for name in names(op, problem=problem)}


@pytest.mark.parametrize("op", GEMMS)
def test_the_split_tactics_meet_so_few_tiles_that_any_routing_is_split(op):
    every_case = (case for round_ in cases.rounds_for(PROBLEM, "sm_100") for case in round_)
    sums = set()
    for problem in (case.problem for case in every_case if getattr(case, op).splits_k):
        (n, k), token_tiles = problem.matrix(op), max_tiles(problem, worker.MAX_REPLAYED_TOKENS, 16)
        if 3 * token_tiles * cdiv(n, 128) <= SPLIT_SLOTS and cdiv(k, 64) % 4:
            sums.add(problem.finalize)
    assert sums == {("atomic", dtype) for dtype, ordered in cases.SUMS if not ordered}


def test_the_rounds_hold_every_short_stage_one_stage_tiles_and_slabs():
    problems = {case.problem for round_ in cases.rounds_for(PROBLEM, "sm_100") for case in round_}
    steps = {cdiv(k, 64) for problem in problems for k in (problem.hidden, problem.intermediate)}
    assert {count % 4 for count in steps} == {0, 1, 2, 3} and min(steps) == 1
    for n_tile in (128, 256, 512):
        tokens = max(worker.TOKEN_COUNTS)
        assert any(_slab_blocks(p, n_tile, tokens) * n_tile < p.hidden for p in problems)


def test_the_check_runs_once_per_build(plant, monkeypatch, cache_dir):
    started = plant()
    assert build().backend == "cutedsl"
    build(num_experts=64)
    first_use._known.clear()
    build()
    assert (len(started()), len(records(cache_dir))) == (1, 1)
    monkeypatch.setattr(first_use, "build_id", lambda: "another")
    build()
    assert (len(started()), len(records(cache_dir))) == (2, 2)
    assert all(map(has_ended, started()))


def test_an_architecture_that_has_run_is_not_checked(plant, have_run):
    started = plant()
    have_run("sm100", "sm_100")
    assert (build().backend, started()) == ("cutedsl", [])


@pytest.mark.parametrize(
    ("how", "words", "processes"),
    [
        ("wrong", "wrong result: relative error 0.5, above 0.006", 1),
        ("raise", "RuntimeError: CUDA error: an illegal instruction was encountered", 3),
        ("crash", "the process ended with status 3: last words", 3),
        ("hang", "no answer within 1.5 s", 3),
    ],
)
def test_a_tactic_that_fails_is_named_and_not_used(plant, monkeypatch, how, words, processes):
    started = plant({"fc2 n128_t128_x2": how})
    if how == "hang":
        monkeypatch.setattr(rounds, "RUN_SECONDS", 1.5)
    for _ in range(2):  # The second time, from the record.
        first_use._known.clear()
        with pytest.warns(UserWarning, match="not used: fc2 n128_t128_x2 .*doctor --verify"):
            layer = build()
        assert rejected(layer, "fc1") == {}
        assert rejected(layer, "fc2") == {"n128_t128_x2": f"failed its check on sm_100: {words}"}
    assert len(started()) == processes and all(map(has_ended, started()))


def test_the_default_moves_off_a_faulty_tactic_even_if_only_float16_shows_it(plant):
    plant()
    layer = build()
    default = layer.explain(64, 2)["fc2"]["choice"]["name"]
    plant({f"fc2 {default}float16": "wrong"})
    with pytest.warns(UserWarning, match=default):
        assert layer.explain(64, 2, torch.float16)["fc2"]["choice"]["name"] != default
    assert default in rejected(layer, "fc2")


@pytest.mark.parametrize("call", [(2, torch.float16), (13, torch.bfloat16)], ids=str)
def test_a_call_that_needs_other_kernels_has_them_checked_or_raises(plant, call):
    started = plant()
    layer = build()
    plant({"start": "memory"})
    inputs = uniform_inputs("cpu", ids=(0,) * call[0], dtype=call[1])
    for use in (partial(layer, *inputs), partial(layer.warmup, 4, *call)):
        with pytest.raises(RuntimeError, match=r"will not run unverified.*out of memory"):
            use()
    plant()
    for _ in range(2):
        layer.explain(4, *call)
    assert len(started()) == 4


def test_a_fault_at_the_layers_own_size_is_blamed_on_its_own_tactic(plant):
    plant({"fc2 n128_t128_x2128": "wrong"})
    with pytest.warns(UserWarning, match="failed their check"):
        layer = build()
    assert (rejected(layer, "fc1"), list(rejected(layer, "fc2"))) == ({}, ["n128_t128_x2"])
    assert rejected(build_with_long_k(), "fc2") == {}


def test_a_broken_pin_raises(plant):
    plant({f"fc2 {name}": "wrong" for name in names("fc2", "n256")})
    with pytest.warns(UserWarning, match="failed their check"):
        assert build(policy=TilePolicy(fc2_n_tile=128)).backend == "cutedsl"
        with pytest.raises(ValueError, match=r"(?s)(?=.*fc2_n_tile=256)(?=.*failed its check)"):
            build(policy=TilePolicy(fc2_n_tile=256))


def test_nothing_left_raises_and_does_not_fall_back(plant):
    plant({f"fc1 {name}": "wrong" for name in names("fc1")})
    with pytest.warns(UserWarning), pytest.raises(ValueError, match=r"no tactic.*failed its check"):
        build()


@pytest.mark.parametrize(
    ("failures", "words"),
    [
        ({"start": "memory"}, "CUDA out of memory"),
        ({"start": "crash"}, "status 3: last words"),
        ({"start": "hang"}, "no answer within 1 s"),
        ({"fc1 n128_t64_x1": "memory"}, "CUDA out of memory"),
        ({"fc1 n128_t64_x1": "killed"}, "status -9"),
    ],
    ids=str,
)
def test_a_check_that_cannot_start_leaves_the_layer_on_torch_and_keeps_nothing(
    plant, monkeypatch, cache_dir, failures, words
):
    plant(failures)
    with monkeypatch.context() as patch:
        if "within" in words:
            patch.setattr(rounds, "SET_UP_SECONDS", 1)
        with pytest.warns(UserWarning, match=f"unverified.*{words}"):
            layer = build()
    assert (layer.backend, records(cache_dir)) == ("torch", [])
    assert_all(layer(*uniform_inputs("cpu")), 54)
    plant()
    assert (build().backend, len(records(cache_dir))) == ("cutedsl", 1)


def test_a_check_that_cannot_start_raises_where_torch_will_not_do(plant, monkeypatch):
    plant({"start": "memory"})
    with pytest.raises(RuntimeError, match=r"will not run unverified.*out of memory"):
        build(backend="cutedsl")
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="cannot be honoured"):
        build(policy=TilePolicy(fc2_n_tile=128))
    monkeypatch.setenv("MOE_GEMM_STRICT", "1")
    monkeypatch.setattr(KernelCache, "missing", lambda *_: [])
    with pytest.raises(RuntimeError, match=r"will not run unverified.*out of memory"):
        build()


def test_a_missing_interpreter_or_compiler_warns(blackwell, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    with pytest.warns(UserWarning, match="unverified.*No such file"):
        build()

    def compile_fails(*_):
        raise RuntimeError("the compiler failed:\nMemoryError\n")

    monkeypatch.setattr(KernelCache, "compile", compile_fails)
    with pytest.warns(UserWarning, match=r"unverified.*\(MemoryError\)"):
        build()


def test_a_fault_is_named_even_if_the_check_cannot_go_on(plant, cache_dir):
    plant({"fc2 n128_t64_x1": "crash", "restart": "raise"})
    with pytest.warns(UserWarning, match="unverified.*fc2 n128_t64_x1 failed"):
        assert (build().backend, records(cache_dir)) == ("torch", [])


@pytest.mark.parametrize(
    "damage", ["", "\0\xff", '{"format": 1, "faults": [{', "[]", '{"format": 0, "faults": []}']
)
def test_a_damaged_record_is_made_again(plant, cache_dir, damage):
    started = plant()
    build()
    (record,) = records(cache_dir)
    record.write_text(damage)
    first_use._known.clear()
    build()
    assert (len(started()), json.loads(record.read_text())["faults"]) == (2, [])


def test_a_record_that_anyone_could_have_written_is_made_again(plant, cache_dir):
    started = plant()
    build()
    records(cache_dir)[0].chmod(0o666)
    for _ in range(2):
        first_use._known.clear()
        build()
    assert len(started()) == 2


def test_a_cache_that_cannot_be_written_costs_one_check_per_process(plant, cache_dir):
    started = plant()
    (cache_dir / "verified").touch()
    with pytest.warns(UserWarning, match="cannot record .*Not a directory"):
        build()
    build()
    assert len(started()) == 1


def test_strict_mode_compiles_nothing_for_the_check(plant, monkeypatch, tmp_path):
    started = plant()
    monkeypatch.setenv("MOE_GEMM_STRICT", "1")
    monkeypatch.setenv("MOE_GEMM_CACHE_DIR", str(tmp_path / "empty"))
    with pytest.raises(RuntimeError, match="moe-gemm compile"):
        build()
    assert started() == []


def check_in_daemon():
    def check():
        warnings.simplefilter("ignore")
        settings = read_settings()
        sys.exit(len(first_use.known_faults(PROBLEM, torch.device("cpu"), settings)))

    process = FORK.Process(target=check, daemon=True)
    process.start()
    return process


def test_daemons_that_start_together_share_one_check_in_a_new_interpreter(plant):
    started = plant({"fc1 n256_t256_x1": "wrong"}, fork=False)
    daemons = [check_in_daemon() for _ in range(3)]
    wait_for(lambda: not any(process.is_alive() for process in daemons))
    assert ([process.exitcode for process in daemons], len(started())) == ([1, 1, 1], 1)


def test_a_hanging_worker_ends_with_its_parent(plant, tmp_path):
    started = plant({"fc1 n128_t16_x1": "hang"})
    daemon = check_in_daemon()
    wait_for((tmp_path / "started.hanging").exists)
    daemon.kill()
    daemon.join()
    wait_for(lambda: has_ended(started()[0]))


def run_doctor(capsys, *flags):
    status = cli.main(["doctor", *flags])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    faults = [line.removeprefix("FAULT ") for line in lines if line.startswith("FAULT")]
    assert (status, lines[-1]) == (int(bool(faults)), f"Faults found: {len(faults) or 'none'}")
    return lines, faults


def test_doctor_with_no_gpu(capsys, monkeypatch, cache_dir):
    pytest.importorskip("cutlass")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(doctor, "driver_version", lambda: None)
    lines, faults = run_doctor(capsys, "--verify")
    assert faults == ["verify needs a GPU"]
    assert {"compiler builds a kernel for sm_90", f"cache {cache_dir}"} < set(lines)
    for start in ("GPU none visible", "CuTeDSL nvidia-cutlass-dsl 4.", "driver none found"):
        assert any(line.startswith(start) for line in lines)


def test_doctor_names_install_faults(capsys, monkeypatch, tmp_path):
    def too_old(_):
        raise RuntimeError("The NVIDIA driver on your system is too old\nPlease update it")

    versions = {"nvidia-cutlass-dsl": "4.9.0", "nvidia-cutlass-dsl-libs-cu13": "4.8.1"}
    monkeypatch.setattr(doctor, "compiler_versions", lambda: versions)
    monkeypatch.setattr(doctor, "driver_version", lambda: "535.1")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(autotune.Device, "of", too_old)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    (tmp_path / "file").touch()
    monkeypatch.setenv("MOE_GEMM_CACHE_DIR", str(tmp_path / "file" / "cache"))
    expected = ["ffi is missing", "cu13 4.8.1 is not", "too old", "needs 580", "has no CUDA"]
    expected += ["compiler", "cannot write"]
    for words, fault in zip(expected, run_doctor(capsys)[1], strict=True):
        assert words in fault
    monkeypatch.setenv("MOE_GEMM_FC2_N_TILE", "64")
    assert "MOE_GEMM_FC2_N_TILE" in run_doctor(capsys)[1][-1]


def test_doctor_names_every_bad_variable_and_a_cache_open_to_all(capsys, monkeypatch, cache_dir):
    monkeypatch.setattr(doctor, "_compiler", lambda _: doctor.Remark("compiler", "fine"))
    monkeypatch.setattr(doctor, "_installed_files", list)
    cache_dir.chmod(0o777)
    assert "every user may write" in run_doctor(capsys)[1][-1]
    words = "BACKEND FC1_N_TILE PRECISION QUANTIZE REQUIRE STRICT TABLES TUNE VLLM"
    bad = [f"MOE_GEMM_{word}" for word in words.split()]
    for name in (*bad, "MOE_GEMM_STRIKT"):
        monkeypatch.setenv(name, "maybe")
    lines, faults = run_doctor(capsys)
    assert [fault.split()[1] for fault in faults if fault.startswith("variables")] == bad
    unknown = [line for line in lines if "no such variable" in line]
    assert unknown == ["variables MOE_GEMM_STRIKT is set, but moe-gemm has no such variable"]


def test_doctor_verifies_every_tactic_and_replaces_the_record(plant, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(doctor, "compiler_versions", lambda: dict.fromkeys(doctor.NEEDED, "1"))
    plant({"fc1 n256_t128_x1": "wrong"})
    lines, faults = run_doctor(capsys, "--verify", "--precision", "w4a4")
    assert faults == ["fc1 n256_t128_x1: wrong result: relative error 0.5, above 0.006"]
    state = "CuTeDSL kernels for w4a4; they have never run on sm_100, so are checked at first use"
    assert f"GPU 0 NVIDIA B200, sm_100, 148 SMs: {state}" in lines
    passed = [line for line in lines if line.endswith("ok, error 0.0020")]
    assert len(passed) == len(names("fc1")) + len(names("fc2")) - 1
    with pytest.warns(UserWarning, match="n256_t128_x1"):
        build()

    plant({"start": "memory"})
    assert "could not start" in run_doctor(capsys, "--verify")[1][0]
    for name in ("verdicts", "offered"):
        monkeypatch.setattr(registry, name, getattr(registry, name).__wrapped__)
    monkeypatch.setattr(toolchain, "rejection", lambda *_, **__: "Triton is not installed")
    assert "no w4a16 kernels" in run_doctor(capsys, "--verify", "--precision", "w4a16")[1][0]
    started = plant()
    lines, faults = run_doctor(capsys, "--verify")
    assert faults == [] and "route cutedsl: ok, error 0.0020" in lines
    first_use._known.clear()
    before = len(started())
    assert (rejected(build(), "fc1"), rejected(build_with_long_k(), "fc1")) == ({}, {})
    assert len(started()) == before


def test_doctor_verifies_a_backend_that_runs_only_when_it_is_named(plant, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(doctor, "_compiler", lambda _: doctor.Remark("compiler", "fine"))
    started = plant()
    lines, _ = run_doctor(capsys, "--verify", "--precision", "w4a4", "--backend", "warp_mma")
    assert "verify nvfp4 as w4a4, swiglu, on warp_mma" in lines
    assert (build(backend="warp_mma").backend, len(started())) == ("warp_mma", 1)


def test_doctor_does_not_clear_a_fault_that_showed_at_a_layers_own_size(plant, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(doctor, "_compiler", lambda _: doctor.Remark("compiler", "fine"))
    plant({"fc2 n128_t128_x2128": "wrong"})
    with pytest.warns(UserWarning, match="n128_t128_x2"):
        build()
    assert not any(
        "fc2" in fault for fault in run_doctor(capsys, "--verify", "--weights", "nvfp4")[1]
    )
    first_use._known.clear()
    with pytest.warns(UserWarning, match="n128_t128_x2"):
        build()


@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])
def test_where_triton_is_the_default_its_kernels_are_the_ones_checked(arch):
    pytest.importorskip("triton")
    problem = Problem(256, 128, 8, 8, 2, "bfloat16", SwiGLU())
    names = {spec.name.split("_")[0] for spec in cases.kernels_of(cases.rounds_for(problem, arch))}
    assert names == {"triton"}
    assert [s.family.name for s in subjects.unrun_subjects(problem, arch)] == ["triton"]


@pytest.mark.parametrize(
    ("weights", "precision"), [("mxfp4", "w4a16"), ("fp8", "w8a8"), ("fp8_channel", "w8a16")]
)
def test_every_format_is_checked_at_sizes_that_it_can_have(weights, precision):
    pytest.importorskip("triton")
    problem = Problem(256, 128, 4, 4, 2, "bfloat16", SwiGLU(), precision, weights=weights)
    every_round = cases.rounds_for(problem, "sm_100")
    assert all(every_round)
    for sized in {replace(case.problem, local_experts=1) for some in every_round for case in some}:
        stored = worker.random_weights(sized, torch.device("cpu"), "sm_100")
        assert (stored.hidden, stored.intermediate) == (sized.hidden, sized.intermediate)
