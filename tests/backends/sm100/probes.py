"""What the probes under `kernels` must give, on a GPU or in the PTX checker.

A check takes `launch(spec, arguments, ctas)`, in whose arguments tensors stand for their addresses.
As a program, this runs `short_images` or `hand_overs` on the GPU and prints each case that passed.
"""

import sys
from functools import partial
from itertools import product

import torch

from moe_gemm.backends.cutedsl.kernels.specs import WARP
from moe_gemm.backends.launch import current_stream
from moe_gemm.formats.geometry import (
    CHUNK_ROW_BYTES,
    MMA_ROWS,
    PANEL_STEP_BYTES,
    ROW_GROUP,
    STAGE_STEPS,
    STEP_CODE_BYTES,
)
from moe_gemm.formats.packings.nvfp4_images import NVFP4_IMAGES
from moe_gemm.jit.cache import KernelCache
from moe_gemm.settings import read_settings
from moe_gemm.verify.neighbours import NEIGHBOURS
from tests.backends.sm100.kernels.specs import (
    IMAGE_BYTES,
    IMAGES,
    WGMMA_ROWS,
    HandOverArgs,
    HandOverProbe,
    ShortImageArgs,
    ShortImageProbe,
)

SHORT_IMAGES = [ShortImageProbe(128, 16), *map(ShortImageProbe, (256, 128), (128, 256))]
"""The weights are the M side, the N side with two panels, and the N side that a pair shares."""
SHORT_STEPS = range(1, STAGE_STEPS)
HAND_OVERS = [HandOverProbe(128, 128, 2), HandOverProbe(128, 256), HandOverProbe(128, 256, 2)]
"""The clusters are two tiles, one pair, and two pairs."""
GPU_CTAS, GPU_LAPS, GPU_LAUNCHES, NEIGHBOUR_STARTS = 264, 500, 20, 8


def _random_panels(rows, row_bytes, generator):
    """Returns the codes, and the panels that hold them."""
    codes, scales = (
        torch.randint(256, (rows, width), dtype=torch.uint8, generator=generator)
        for width in (row_bytes, row_bytes // 8)
    )
    return codes, NVFP4_IMAGES.pack_panels(codes, scales)


def check_short_image(launch, spec, steps, device):
    gemm, generator = spec.gemm, torch.Generator().manual_seed(steps)
    tokens, token_image = _random_panels(MMA_ROWS, CHUNK_ROW_BYTES, generator)
    row_bytes = CHUNK_ROW_BYTES + steps * STEP_CODE_BYTES
    weights, panels = _random_panels(spec.n_tile, row_bytes, generator)
    last_images = panels.flatten()[STAGE_STEPS * PANEL_STEP_BYTES :]

    def by_step(codes):
        return codes.long().unflatten(1, (-1, STEP_CODE_BYTES)).transpose(0, 1)[:steps]

    def run(half, stride_error):
        sums = torch.full((steps, MMA_ROWS, spec.columns), -1, dtype=torch.int32, device=device)
        inputs = token_image.to(device), last_images.to(device)
        arguments = ShortImageArgs(*inputs, sums, panels.shape[1], steps, half, stride_error)
        launch(spec, arguments, MMA_ROWS // WGMMA_ROWS)
        return (sums.mT if gemm.swapped else sums).cpu()

    for half, own in enumerate(weights[:, CHUNK_ROW_BYTES:].chunk(gemm.tile_ctas)):
        expected = by_step(tokens[: gemm.cta_rows]) @ by_step(own).mT
        wrong = run(half, 0) != expected
        assert not wrong.any(), f"{spec}, {steps} steps: (step, token, row) {wrong.nonzero()[:8]}"
    # The control has the stride of one step fewer, which only the first group of rows survives.
    same = (run(half, -ROW_GROUP * STEP_CODE_BYTES) == expected).all(1)
    assert same[:, :ROW_GROUP].all(), f"{spec}, {steps} steps: the control did not run"
    assert not same[:, ROW_GROUP:].any(), f"{spec}, {steps} steps: a wrong stride does no harm"


def check_hand_overs(launch, spec, ctas, laps, device):
    tile_ctas, size = spec.gemm.tile_ctas, spec.cluster_ctas
    words = partial(torch.full, dtype=torch.int32, device=device)
    images = torch.randint(1 << 20, (IMAGES, IMAGE_BYTES // 4), dtype=torch.int32, device=device)
    tickets, sums = words((ctas, laps), -1), words((ctas // tile_ctas, laps, WARP), -1)
    launch(spec, HandOverArgs(images, words((1,), 0), tickets, sums, laps), ctas)

    by_rank = tickets.view(-1, size, laps)
    assert (by_rank == by_rank[:, :1]).all(), f"{spec}: a cluster's CTAs got different tickets"
    drawn = by_rank[:, 0].flatten().sort().values
    assert (drawn == torch.arange(len(drawn), device=device)).all(), f"{spec}: a ticket is lost"
    cta = torch.arange(ctas, device=device)[:, None]
    loaded = (cta // size * size + cta % tile_ctas + torch.arange(laps, device=device)) % IMAGES
    by_lane = images.view(IMAGES, -1, WARP, 4).sum((1, 3))
    wrong = sums != by_lane[loaded].unflatten(0, (-1, tile_ctas)).sum(1)
    assert not wrong.any(), f"{spec}: (tile, lap, lane) {wrong.nonzero()[:8]}"


def addresses(arguments, address_of):
    return tuple(address_of(v) if isinstance(v, torch.Tensor) else v for v in arguments)


def _on_gpu(specs):
    """Returns a `launch` that can also keep neighbours busy beside the probe."""
    loaded = KernelCache(read_settings().cache_dir, "sm_90").load(specs)
    kernels = dict(zip(specs, loaded, strict=True))

    def launch(spec, arguments, ctas, neighbours=()):
        torch.cuda.synchronize()
        for neighbour in [*neighbours] * NEIGHBOUR_STARTS:
            neighbour.start()
        kernels[spec](addresses(arguments, torch.Tensor.data_ptr), ctas, current_stream(0))
        torch.cuda.synchronize()

    return launch


def short_images():
    launch = _on_gpu(SHORT_IMAGES)
    for spec, steps in product(SHORT_IMAGES, SHORT_STEPS):
        check_short_image(launch, spec, steps, "cuda")
        print(f"{spec} with {steps} steps", flush=True)


def hand_overs():
    torch.manual_seed(0)
    launch = _on_gpu(HAND_OVERS)
    company = {"nothing": [], **{name: [make()] for name, make in NEIGHBOURS.items()}}
    for spec, (name, neighbours) in product(HAND_OVERS, company.items()):
        beside = partial(launch, neighbours=neighbours)
        for _ in range(GPU_LAUNCHES):
            check_hand_overs(beside, spec, GPU_CTAS, GPU_LAPS, "cuda")
        print(f"{spec} beside {name}", flush=True)


if __name__ == "__main__":
    {"short_images": short_images, "hand_overs": hand_overs}[sys.argv[1]]()
