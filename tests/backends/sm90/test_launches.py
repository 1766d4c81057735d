"""The host side of the Hopper backend, on CPU tensors with kernels that only record their calls."""

import gc
import weakref

import pytest

import autotune
from tests.support.cases import Random, uniform, uniform_inputs


@pytest.mark.parametrize(
    ("tokens", "deterministic", "names"),
    [(9, False, "sort fc1 fc2"), (9, True, "sort fc1 fc2 combine"), (5, True, "fc1 fc2")],
)
def test_every_kernel_gets_its_arguments_and_the_stream(launched, tokens, deterministic, names):
    uniform("cpu", deterministic=deterministic)(*uniform_inputs("cpu", tokens))
    assert [spec.name.split("_")[0] for spec, _ in launched] == names.split()
    for spec, (*groups, grid, stream) in launched:
        assert [len(group) for group in groups] == [len(kind._fields) for kind in spec.arguments]
        assert (grid > 0, stream) == (True, 77)


def test_a_fallback_from_our_kernels_is_announced(launched):
    pytest.importorskip("triton")
    too_many = Random("cpu", 1025, 16, 16)
    with pytest.warns(UserWarning, match="falls back to the triton backend.*1024 local experts"):
        assert too_many.layer().backend == "triton"
    with pytest.warns(UserWarning, match="falls back to the torch backend.*1024 local experts"):
        assert too_many.layer(precision="w4a4", input_scales=(1.0, 1.0)).backend == "torch"


def test_a_warm_call_plans_nothing(launched):
    layer = uniform("cpu")
    layer(*uniform_inputs("cpu", 16))
    stats = autotune.stats()
    layer(*uniform_inputs("cpu", 9))
    assert (autotune.stats(), len(launched)) == (stats, 6)


def test_deleting_a_layer_frees_its_weights_at_once(launched):
    gc.disable()
    try:
        layer = uniform("cpu")
        layer(*uniform_inputs("cpu"))
        weights = weakref.ref(layer._executor.weights)
        del layer
        assert weights() is None
    finally:
        gc.enable()
