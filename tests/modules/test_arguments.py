import pytest
import torch

from moe_gemm import FusedMoE, ReLU2, SwiGLU, TilePolicy
from tests.support.cases import (
    assert_all,
    constant,
    run_python,
    uniform,
    uniform_inputs,
    uniform_matrices,
)

GATE, UP, DOWN = uniform_matrices("cpu")
X, IDS, WEIGHTS = uniform_inputs("cpu", 3)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"up": torch.zeros(8, 128, 256)}, TypeError, "up must be an NVFP4Tensor"),
        ({"up": UP[0]}, ValueError, r"up must be \[L, I, H\].*\[128, 256\]"),
        ({"down": UP}, ValueError, r"down must have shape \[8, 256, 128\]"),
        ({"gate": GATE[:4]}, ValueError, r"gate must have shape \[8, 128, 256\]"),
        ({"gate": None}, ValueError, "gate is None"),
        ({"activation": ReLU2()}, ValueError, "gate must be None"),
        ({"activation": "swiglu"}, TypeError, "activation must be"),
        ({"activation": SwiGLU}, TypeError, "activation must be"),
        ({"up": constant(UP.shape, 1.0, "cpu", scale=0x7F)}, ValueError, r"up.block_scales.*0x7F"),
        ({"up": constant(UP.shape, 1.0, "cpu", scale=0x80)}, ValueError, r"up.block_scales.*0x80"),
        ({"up": constant(UP.shape, torch.inf, "cpu")}, ValueError, r"up.global_scale.*inf"),
        ({"num_experts": 4}, ValueError, "num_experts.*got 4"),
        ({"num_experts": 8.0}, TypeError, "num_experts"),
        ({"expert_offset": 1}, ValueError, "expert_offset"),
        ({"expert_offset": -1}, ValueError, "expert_offset"),
        ({"precision": "w2a8"}, ValueError, "precision.*'w12a16' or 'bf16', got 'w2a8'"),
        ({"precision": "w8a8"}, ValueError, "precision 'w8a8' needs FP8.*got NVFP4"),
        ({"precision": "w4a4"}, ValueError, "input_scales"),
        ({"input_scales": 1.0}, TypeError, "input_scales must be a pair"),
        ({"input_scales": (1.0, torch.zeros(8))}, ValueError, r"input_scales\[1\]"),
        ({"deterministic": "yes"}, TypeError, "deterministic"),
        ({"biases": torch.zeros(8, 128)}, TypeError, r"biases must be \(gate, up, down\)"),
        ({"biases": (None, None, torch.zeros(8, 128))}, ValueError, r"biases\[2\].*\[8, 256\]"),
        ({"policy": 128}, TypeError, "policy"),
        ({"backend": "cuda"}, ValueError, "backend"),
        ({"backend": "cutedsl"}, ValueError, "Hopper.*cpu"),
    ],
)
def test_bad_layer_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        FusedMoE(**{"gate": GATE, "up": UP, "down": DOWN, **changes})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X.float()}, TypeError, "x must have dtype.*got torch.float32"),
        ({"x": X[:, :128]}, ValueError, r"x must have shape \[tokens, 256\], got \[3, 128\]"),
        ({"x": X[None]}, ValueError, "x must have shape"),
        ({"x": X.to("meta")}, ValueError, "x must be on cpu, got meta"),
        ({"topk_ids": [[0, 1]]}, TypeError, "topk_ids must be a torch.Tensor"),
        ({"topk_ids": WEIGHTS}, TypeError, "topk_ids"),
        ({"topk_ids": IDS[:2]}, ValueError, r"topk_ids must have shape \[3, k\]"),
        ({"topk_weights": WEIGHTS[:, :1]}, ValueError, "topk_weights"),
        ({"out": X.half()}, TypeError, "out"),
        ({"out": X[:2].clone()}, ValueError, "out must have shape"),
        ({"out": X}, ValueError, "out must not overlap x"),
        ({"workspace": X}, ValueError, "workspace must not overlap x"),
        ({"workspace": 4096}, TypeError, "workspace"),
    ],
)
def test_bad_call_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        uniform("cpu")(**{"x": X, "topk_ids": IDS, "topk_weights": WEIGHTS, **changes})


def test_out_may_be_beside_x_but_not_partly_on_it():
    buffer = torch.full((4, 512), 6.0, dtype=torch.bfloat16)
    for out in (buffer[1:, :256], buffer[:3, 128:384]):
        with pytest.raises(ValueError, match="overlap"):
            uniform("cpu")(buffer[:3, :256], IDS, WEIGHTS, out=out)
    assert_all(uniform("cpu")(buffer[:3, :256], IDS, WEIGHTS, out=buffer[:3, 256:]), 54)


@pytest.mark.parametrize(
    "build",
    [
        lambda: SwiGLU(limit=0),
        lambda: SwiGLU(alpha=float("nan")),
        lambda: SwiGLU(beta="1"),
        lambda: TilePolicy(fc2_n_tile=64),
        lambda: TilePolicy(fc1_n_tile="128"),
        lambda: TilePolicy(fc2_n256_min_tokens=-1),
    ],
)
def test_bad_options(build):
    with pytest.raises((TypeError, ValueError), match=r"(SwiGLU|TilePolicy)'s \w+ must"):
        build()


def test_auto_precision_is_w4a16_off_blackwell():
    assert uniform("cpu", input_scales=(1.0, 1.0)).precision == "w4a16"


@pytest.mark.parametrize("fault", ["missing", "shape", "scale"])
def test_a_bad_state_dict_changes_nothing(fault):
    layer = uniform("cpu")
    state = {key: tensor.clone() for key, tensor in layer.state_dict().items()}
    state["up.global_scale"] *= 2
    if fault == "missing":
        del state["down.codes"]
    elif fault == "shape":
        state["down.codes"] = state["down.codes"][:4]
    else:
        state["down.global_scale"][3] = torch.nan
    with pytest.raises(RuntimeError, match="down"):
        layer.load_state_dict(state, strict=False)
    assert_all(layer(X, IDS, WEIGHTS), 54)


def test_imports_start_neither_cuda_nor_the_compiler():
    script = (
        "import sys, autotune, torch\n"
        "assert 'moe_gemm' not in sys.modules\n"
        "from moe_gemm import *\n"
        "print(torch.cuda.is_initialized(), {'cutlass', 'tvm_ffi', 'bench_moe'} & set(sys.modules))"
    )
    assert run_python("-c", script).strip() == "False set()"
