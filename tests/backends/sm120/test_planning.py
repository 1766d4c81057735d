"""Where the warp-MMA family is offered, and what it is chosen for. Nothing is compiled."""

from dataclasses import replace

import pytest

from autotune import Device
from moe_gemm import Linear, SwiGLU
from moe_gemm.backends import registry
from moe_gemm.formats.nvfp4 import NVFP4
from moe_gemm.ops.moe import GEMMS, Problem
from moe_gemm.settings import read_settings
from moe_gemm.tuning.catalog import MoECatalog
from moe_gemm.tuning.planner import Planner
from moe_gemm.verify import subjects
from moe_gemm.verify.has_run import HAVE_RUN
from tests.support.cases import Random, uniform, uniform_inputs
from tests.support.tactics import pairs_under

RTX, HOPPER = Device("sm_120", "an RTX", 170), Device("sm_90", "a Hopper", 132)
LAYER = Problem(2048, 1536, 64, 64, 8, "bfloat16", SwiGLU())
each_format = pytest.mark.parametrize(("weights", "precision"), registry.FAMILIES["sm90"].packings)


def plan(device, problem, tokens, backend="auto", **variables):
    planner = Planner(read_settings(environ=variables), device, backend=backend)
    return [choice.tactic for choice in planner.lookup(planner.runner(problem, tokens))]


@each_format
def test_it_is_sm_120s_default_for_every_format_under_every_pin(weights, precision):
    problem = replace(LAYER, weights=weights, precision=precision)
    assert registry.fallback_notice(RTX, problem) is None
    for pins in ((128, 256), (256, 128)):
        variables = {f"MOE_GEMM_FC{i}_N_TILE": str(pin) for i, pin in enumerate(pins, 1)}
        tiling, *tactics = plan(RTX, problem, 4096, **variables)
        assert (tiling.family, tiling.backend) == ("sm120", "cutedsl")
        assert tuple(tactic.n_tile for tactic in tactics) == pins


@pytest.mark.parametrize("arch", ["sm_120", "sm_121"])
def test_input_scales_make_auto_w4a4(arch):
    assert registry.auto_precision(NVFP4, arch, has_input_scales=True) == "w4a4"
    assert registry.auto_precision(NVFP4, arch, has_input_scales=False) == "w4a16"
    assert registry.auto_precision(NVFP4, "sm_90", has_input_scales=True) == "w4a16"


@pytest.mark.parametrize("precision", ["w4a16", "w4a4"])
def test_the_default_tile_grows_with_the_batch(precision):
    problem = replace(LAYER, precision=precision)
    assert [plan(RTX, problem, tokens)[0].token_tile for tokens in (16, 8192)] == [8, 128]


@pytest.mark.parametrize("backend", ["auto", "cutedsl", "triton"])
def test_hopper_never_hears_of_it_unless_it_is_asked_for(backend):
    report = Planner(read_settings(), HOPPER, backend=backend).explain(LAYER, 4)
    assert "warp_mma" not in str(report) and "_warp" not in str(report)


@pytest.mark.parametrize(("device", "is_emulated"), [(HOPPER, True), (RTX, False)])
def test_on_request_only_a_gpu_that_lacks_the_instruction_emulates_it(device, is_emulated):
    problem = replace(LAYER, precision="w4a4")
    _, fc1, fc2 = plan(device, problem, 100, "warp_mma")
    assert fc1.backend == ("warp_mma" if is_emulated else "cutedsl")
    _, first, second, quantize = registry.layer_kernels(problem, fc1, fc2)
    assert first.is_emulated == second.is_emulated == is_emulated != quantize.converts_in_hardware


def test_a_gpu_with_no_bulk_copies_is_refused():
    with pytest.raises(ValueError, match=r"'warp_mma' cannot run this layer.*the device is sm_89"):
        registry.offered(Device("sm_89", "an Ada", 128), LAYER, "warp_mma")


def test_its_rows_on_hopper_have_keys_of_their_own_that_can_be_tuned_offline():
    planner = Planner(read_settings(), HOPPER, backend="warp_mma")
    layer, usual = planner.runner(LAYER, 4), Planner(read_settings(), HOPPER).runner(LAYER, 4)
    taken = {usual.key, *(part.key for tiling in usual.eligible for part in usual.parts(tiling))}
    for runner in (layer, *(part for tiling in layer.eligible for part in layer.parts(tiling))):
        rebuilt = MoECatalog().rebuild(runner.key, planner.tuner)
        assert runner.key not in taken and rebuilt.eligible == runner.eligible
        assert rebuilt.build == runner.build == registry.FAMILIES["sm120"].build


@pytest.mark.parametrize("arch", ["sm_90", "sm_100", "sm_120"])
def test_no_two_kernels_or_tilings_on_one_gpu_share_a_name(arch):
    device, kernels = Device(arch, "a GPU", 100), set()
    for weights, precision in registry.FAMILIES["sm90"].packings:
        problem = replace(LAYER, weights=weights, precision=precision)
        tilings = registry.verdicts(device, problem, "warp_mma")
        names = [str(tiling) for tiling in tilings]
        assert all(names.count(str(t)) == 1 for t, reason in tilings.items() if reason is None)
        pairs = (pair for t in tilings if t.backend != "torch" for pair in pairs_under(t, problem))
        own = (pair for pair in pairs if pair[0].backend != "triton")
        kernels |= {spec for pair in own for spec in registry.layer_kernels(problem, *pair)}
    assert len({spec.name for spec in kernels}) == len(kernels)


@pytest.mark.parametrize(
    ("device", "backend", "family"), [(RTX, "auto", "sm120"), (HOPPER, "warp_mma", "warp_mma")]
)
def test_the_first_use_check_covers_what_a_layer_runs(device, backend, family, monkeypatch):
    monkeypatch.delitem(HAVE_RUN, ("warp_mma", "sm_90"))
    problem = replace(LAYER, precision="w4a4")
    (subject,) = subjects.unrun_subjects(problem, device.arch, backend)
    assert subject.family.name == family
    checked = set(subjects.first_use_kernels(problem, device.arch, backend))
    for tiling in registry.offered(device, problem, backend):
        for op in GEMMS:
            assert {tactic.kernel(problem, op) for tactic in tiling.tactics(problem, op)} <= checked


def test_a_layer_launches_its_kernels(launched):
    layer = uniform("cpu", backend="warp_mma", precision="w4a4", input_scales=(1.0, 1.0))
    layer(*uniform_inputs("cpu", 20))
    assert layer.backend == "warp_mma"
    assert [spec.name.endswith("_warp_emulated") for spec, _ in launched[-3:]] == [0, 1, 1]


def test_it_has_no_dense_product(launched):
    with pytest.raises(ValueError, match=r"'warp_mma' cannot run this Linear: it has no dense"):
        Linear(Random("cpu").matrices[0].dequantize()[0].bfloat16(), backend="warp_mma")
