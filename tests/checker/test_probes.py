"""Calibration on the probes, which run Blackwell's descriptors and hand-overs on an H100."""

from itertools import product

import pytest
import torch

from tests.backends.sm100 import probes
from tests.backends.sm100.probes import HAND_OVERS, SHORT_IMAGES, SHORT_STEPS
from tests.ptxsim.faults import Kind
from tests.ptxsim.launch import KernelLaunch
from tests.ptxsim.layer_case import as_bytes
from tests.ptxsim.machine import Machine
from tests.ptxsim.planting import READS_EARLY, finds, remove
from tests.ptxsim.ptx_cache import compile_ptx

pytest.importorskip("cutlass")
KERNELS = [*SHORT_IMAGES, *HAND_OVERS]
LAPS = 8


class Launcher:
    """Launches in the checker, and collects the forms that ran."""

    def __init__(self, kernel_folder, edit=str):
        self.ptx, self.edit = compile_ptx(KERNELS, "sm_90", kernel_folder / "ptxsim"), edit
        self.forms = set()

    def __call__(self, spec, arguments, ctas):
        machine, tensors = Machine(0, ctas), {}

        def allocate(tensor):
            address = machine.memory.output(f"{len(tensors)}", tensor.nbytes, as_bytes(tensor))
            tensors[address] = tensor
            return address

        values, text = probes.addresses(arguments, allocate), self.edit(self.ptx[spec])
        shape = (ctas, 1, 1), spec.threads, spec.shared_bytes, (spec.cluster_ctas, 1, 1)
        machine.run([KernelLaunch(str(spec), text, values, *shape)])
        for address, tensor in tensors.items():
            result = torch.from_numpy(machine.memory.result(address))
            tensor.copy_(result.view(tensor.dtype).view(tensor.shape))
        self.forms |= machine.forms


def hand_over(launcher, spec):
    torch.manual_seed(0)
    probes.check_hand_overs(launcher, spec, 2 * spec.cluster_ctas, LAPS, "cpu")


def all_forms(kernel_folder):
    launcher = Launcher(kernel_folder)
    for spec, steps in product(SHORT_IMAGES, SHORT_STEPS):
        probes.check_short_image(launcher, spec, steps, "cpu")
    for spec in HAND_OVERS:
        hand_over(launcher, spec)
    return launcher.forms


@pytest.mark.parametrize(("spec", "steps"), list(product(SHORT_IMAGES, SHORT_STEPS)), ids=str)
def test_wgmma_reads_a_short_image(spec, steps, kernel_folder):
    probes.check_short_image(launcher := Launcher(kernel_folder), spec, steps, "cpu")
    modes = (32, 256 * steps), (128, 1024)
    assert {f"wgmma: swizzle {a}, stride {b}, leading offset 16" for a, b in modes} < launcher.forms


@pytest.mark.parametrize("spec", HAND_OVERS, ids=str)
def test_a_cluster_hands_over_every_ticket_and_stage(spec, kernel_folder):
    hand_over(launcher := Launcher(kernel_folder), spec)
    assert f"cluster of {spec.cluster_ctas}" in launcher.forms
    assert any("multicast" in form for form in launcher.forms) == (spec.cluster_n == 2)


@pytest.mark.parametrize("order", ["release", "acquire"])
@pytest.mark.parametrize("fence", ["fence", "fence.proxy.async::generic"])
def test_a_missing_fence_is_found(fence, order, kernel_folder):
    with finds({*READS_EARLY, Kind.PROXY_FENCE}):
        hand_over(Launcher(kernel_folder, remove(f"{fence}.{order}")), HAND_OVERS[-1])
