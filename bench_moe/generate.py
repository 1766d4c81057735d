"""Times transformers' `generate` with its own bfloat16 experts, then with ours.

The model has Qwen3-30B-A3B's sizes and random weights, made on the GPU. It needs an 80 GB card.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers

from autotune import MismatchError
from autotune.support.command_line import run_command
from bench_moe.failures import Failures
from bench_moe.flags import iteration_count
from moe_gemm import FusedMoE, quantize_nvfp4
from moe_gemm.cli.flags import add_flag

GIB = 1 << 30


class Scenario(NamedTuple):
    """With one new token, it is the prompt that is timed and counted."""

    batch: int
    prompt: int
    new: int


QWEN3_30B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
TINY = QWEN3_30B | {
    "vocab_size": 64,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "head_dim": 8,
    "moe_intermediate_size": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
CASES = (Scenario(1, 4, 16), Scenario(32, 4, 16), Scenario(4, 1024, 1))
TINY_CASES = (Scenario(1, 4, 2), Scenario(2, 4, 2), Scenario(2, 8, 1))


def build_model(sizes: dict[str, Any], device: torch.device) -> Any:
    """Builds a random model with transformers' default experts."""
    torch.manual_seed(0)
    library: Any = transformers
    with device:
        config = library.Qwen3MoeConfig(**sizes)
        model = library.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def replace_experts(model: Any, max_tokens: int) -> int:
    """Quantises the experts a layer at a time, and returns the bytes of their NVFP4 form."""
    size = 0
    for layer in model.model.layers:
        stacks = (*layer.mlp.experts.gate_up_proj.chunk(2, 1), layer.mlp.experts.down_proj)
        gate, up, down = matrices = [quantize_nvfp4(stack) for stack in stacks]
        size += sum(
            m.codes.nbytes + m.block_scales.nbytes + m.global_scale.nbytes for m in matrices
        )
        layer.mlp.experts = FusedMoE(gate, up, down)
    # All layers run the same kernels, and this compiles them side by side.
    layer.mlp.experts.warmup(max_tokens, model.config.num_experts_per_tok)
    return size


def time_generate(model: Any, prompts: torch.Tensor, new: int) -> float:
    """Returns the seconds until the tokens are on the host."""
    start = time.perf_counter()
    tokens = model.generate(
        prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=new, do_sample=False
    ).cpu()
    seconds = time.perf_counter() - start
    if tokens.shape[1] != prompts.shape[1] + new:
        raise RuntimeError(f"generate gave {tokens.shape[1] - prompts.shape[1]} of {new} tokens")
    return seconds


def measure(model: Any, case: Scenario, iters: int) -> str:
    """Describes the median rate and its range, after one run to warm up, and the peak memory."""
    generator, device = torch.Generator().manual_seed(0), model.device
    shape = (case.batch, case.prompt)
    prompts = torch.randint(model.config.vocab_size, shape, generator=generator).to(device)
    if not model(prompts, logits_to_keep=1).logits.isfinite().all():
        raise MismatchError("the logits are not finite")
    time_generate(model, prompts, min(case.new, 2))
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    count = case.batch * (case.new if case.new > 1 else case.prompt)
    rates = [count / time_generate(model, prompts, case.new) for _ in range(iters)]
    text = f"{statistics.median(rates):.1f} tokens/s ({min(rates):.1f} to {max(rates):.1f})"
    if device.type == "cuda":
        text += f", peak {torch.cuda.max_memory_allocated() / GIB:.3g} GiB"
    return text


def report(
    model: Any, label: str, expert_bytes: int, cases: Sequence[Scenario], iters: int
) -> Failures:
    """Prints each result as soon as it is known, and returns the cases that have none."""
    is_gpu = model.device.type == "cuda"
    whole = f", whole model {torch.cuda.memory_allocated() / GIB:.3g} GiB" if is_gpu else ""
    print(f"{label}: experts {expert_bytes / GIB:.3g} GiB{whole}", flush=True)
    failures = Failures()
    for case in cases:
        phase = f"decode, {case.new} new" if case.new > 1 else "prefill"
        name = f"batch {case.batch}, prompt {case.prompt}, {phase}"
        with failures.of(f"{label}, {name}"):
            print(f"  {name}: {measure(model, case, iters)}", flush=True)
    return failures


def _benchmark(args: argparse.Namespace) -> int:
    if not args.tiny and not torch.cuda.is_available():
        raise ValueError("torch sees no GPU; --tiny runs a toy model on the CPU")
    sizes, cases = (TINY, TINY_CASES) if args.tiny else (QWEN3_30B, CASES)
    where = "A toy model on the CPU" if args.tiny else torch.cuda.get_device_name()
    print(
        f"{where}, torch {torch.__version__}, transformers {transformers.__version__}", flush=True
    )
    if not args.tiny:
        # cuDNN's attention plans anew for each sequence length, which would swamp the experts.
        torch.backends.cuda.enable_cudnn_sdp(False)
    model = build_model(sizes, torch.device("cpu" if args.tiny else "cuda"))
    size = sum(tensor.nbytes for name, tensor in model.named_parameters() if ".experts." in name)
    label = f"transformers bf16 ({model.config._experts_implementation})"
    failures = report(model, label, size, cases, args.iters)
    size = replace_experts(model, max(case.batch * case.prompt for case in cases))
    label = f"moe-gemm NVFP4 ({model.model.layers[0].mlp.experts.backend})"
    failures |= report(model, label, size, cases, args.iters)
    return failures.report()


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the benchmark, prints its table, and returns the exit status."""
    parser = argparse.ArgumentParser(prog="python -m bench_moe.generate", description=__doc__)
    parser.set_defaults(run=_benchmark)
    add_flag(parser, "tiny", action="store_true", help="a toy model on the CPU, to try the script")
    add_flag(parser, "iters", type=iteration_count, default=3, metavar="N", help="default: 3")
    return run_command(parser, argv)


if __name__ == "__main__":
    raise SystemExit(main())
