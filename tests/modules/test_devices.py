"""All four modules on the meta device, under `map_location`, a default device and autocast."""

import contextlib
import copy
import io

import pytest
import torch

from moe_gemm import FusedMoE, Linear, MoEBlock, Router, quantize_nvfp4
from moe_gemm.formats.base import parts_of, values_of
from moe_gemm.formats.registry import FORMATS, MAIN_FORMATS

EXPERTS, HIDDEN, INTERMEDIATE = 4, 160, 32
SHAPES = (INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
CPU, META = torch.device("cpu"), torch.device("meta")
MODES = {
    "default device": lambda: META,
    "bfloat16 autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "float16 autocast": lambda: torch.autocast("cpu", torch.float16),
    "inference": torch.inference_mode,
}


def layer(draw, weights="nvfp4", **options):
    matrices = (FORMATS[weights].quantize(draw(EXPERTS, *shape)) for shape in SHAPES)
    return FusedMoE(*matrices, biases=[draw(EXPERTS, rows) for rows, _ in SHAPES], **options)


def linear(draw, weights, **options):
    return Linear(FORMATS[weights].quantize(draw(16, HIDDEN)), draw(16), **options)


def router(draw, **options):
    biases = {"bias": draw(EXPERTS), "selection_bias": draw(EXPERTS)}
    return Router(draw(EXPERTS, HIDDEN), 2, **biases, **options)


def block(draw):
    shared = [quantize_nvfp4(draw(*shape)) for shape in SHAPES]
    return MoEBlock(router(draw), layer(draw), shared_experts=shared, shared_gate=draw(1, HIDDEN))


def w4a4_layer(draw):
    scale = 0.001 * (1 + draw.seed)
    return layer(draw, precision="w4a4", input_scales=(scale, 2 * scale))


MAKERS = {
    **{f"{name} layer": lambda draw, name=name: layer(draw, name) for name in MAIN_FORMATS},
    **{f"{n} linear": lambda draw, n=n: linear(draw, n) for n in MAIN_FORMATS},
    "w4a4 layer": w4a4_layer,
    "router": router,
    "block": block,
}


class Draw:
    def __init__(self, device="cpu", seed=0):
        self.device, self.seed = device, seed
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape):
        values = torch.randn(shape, generator=self._generator, device="cpu")
        return (values / 8).to(self.device, torch.bfloat16)


@pytest.fixture(params=MAKERS)
def make(request):
    return lambda device="cpu", seed=0: MAKERS[request.param](Draw(device, seed))


@pytest.fixture(params=["built there", "moved there", "mapped there"])
def on_meta(request, make):
    if request.param == "built there":
        return make("meta", seed=1)
    return make(seed=1).to(META) if request.param == "moved there" else reloaded(make(seed=1), META)


def run(module, device="cpu"):
    x = Draw(device, seed=9)(5, HIDDEN)
    if isinstance(module, FusedMoE):
        ids = torch.arange(10, device=device).view(5, 2) % EXPERTS
        return module(x, ids, torch.ones(5, 2, device=device))
    return torch.cat(module(x), 1) if isinstance(module, Router) else module(x)


def reloaded(module, map_location):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location, weights_only=False)


def devices_of(module):
    stated = {part.device for part in module.modules() if isinstance(part, FusedMoE)}
    return stated | {tensor.device for tensor in module.state_dict().values()}


def layout_of(module):
    return {key: (tensor.shape, tensor.dtype) for key, tensor in module.state_dict().items()}


def test_on_meta_a_module_has_shapes_and_no_values(make, on_meta):
    real = make()
    for module in (on_meta, copy.deepcopy(on_meta)):
        module.warmup(*((4, 2) if isinstance(module, FusedMoE) else (4,)))
        out, expected = run(module, "meta"), run(real)
        assert (out.device, out.shape, out.dtype) == (META, expected.shape, expected.dtype)
        assert (devices_of(module), layout_of(module)) == ({META}, layout_of(real))
    with pytest.raises(NotImplementedError, match="meta tensor"):
        on_meta.to(CPU)


def test_to_empty_and_a_load_fill_it(make, on_meta, device):
    source = make(device)
    on_meta.to_empty(device=device).load_state_dict(source.state_dict())
    assert devices_of(on_meta) == devices_of(source)
    assert repr(on_meta) == repr(source)
    torch.testing.assert_close(run(on_meta, device), run(source, device))


def test_assign_takes_a_module_to_its_state(make, on_meta, device):
    source = make(device)
    on_meta.load_state_dict(source.state_dict(), assign=True)
    assert repr(on_meta) == repr(source)
    torch.testing.assert_close(run(on_meta, device), run(source, device))
    on_meta.load_state_dict(make("meta").state_dict(), assign=True)
    assert devices_of(on_meta) == {META}


def test_a_copy_to_or_from_meta_is_never_silent(make):
    module, empty = make(), make("meta")
    with pytest.warns(UserWarning, match="is a no-op"):
        empty.load_state_dict(module.state_dict())
    assert devices_of(empty) == {META}
    with pytest.raises(RuntimeError, match="meta"):
        module.load_state_dict(empty.state_dict())
    assert torch.equal(run(module), run(make()))


def test_load_weights_needs_storage_and_values():
    matrices = [Draw()(EXPERTS, *shape) for shape in SHAPES]
    empty = [matrix.to(META) for matrix in matrices]
    with pytest.raises(ValueError, match="call to_empty first"):
        FusedMoE(*empty).load_weights(*matrices)
    with pytest.raises(ValueError, match="no values"):
        FusedMoE(*matrices).load_weights(*empty)


def test_input_scales_outlast_the_meta_device():
    source = w4a4_layer(Draw())
    state = {key: tensor for key, tensor in source.state_dict().items() if key != "input_scales"}
    module = w4a4_layer(Draw(seed=1))
    module.load_state_dict(source.state_dict())
    module.to(META).load_state_dict(state, assign=True)
    assert torch.equal(run(module), run(source))


def test_a_named_backend_is_asked_for_once_there_is_storage():
    draw = Draw("meta")
    for make in (layer, router, lambda draw, **options: linear(draw, "nvfp4", **options)):
        module = make(draw, backend="cutedsl")
        with pytest.raises(ValueError, match="backend 'cutedsl' cannot run"):
            module.to_empty(device=CPU)
        assert devices_of(module) == {META}


@pytest.mark.hopper
@pytest.mark.parametrize(("saved", "loaded"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_the_device_and_the_backend_follow_map_location(make, saved, loaded):
    module, expected = reloaded(make(saved), loaded), make(loaded)
    # The two devices' quantisers may differ in a global scale's last bit.
    expected.load_state_dict(make(saved).state_dict())
    assert (devices_of(module), repr(module)) == (devices_of(expected), repr(expected))
    torch.testing.assert_close(run(module, loaded), run(expected, loaded))


@pytest.mark.parametrize("mode", MODES)
def test_the_callers_modes_change_no_module(make, mode):
    with MODES[mode]():
        module, other = make(), make(seed=1)
        other.load_state_dict(module.state_dict())
        module.warmup(*((4, 2) if isinstance(module, FusedMoE) else (4,)))
        outputs = [run(each) for each in (module, other, copy.deepcopy(module))]
    assert all(torch.equal(out, run(make())) for out in outputs)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("weights", MAIN_FORMATS)
def test_the_callers_modes_change_no_quantiser(weights, mode):
    tensor, results = Draw()(3, *SHAPES[0]).float(), []
    for context in (MODES[mode](), contextlib.nullcontext()):
        with context:
            matrix = FORMATS[weights].quantize(tensor)
            results.append([*parts_of(matrix), values_of(matrix)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
