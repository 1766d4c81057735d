"""Model presets, and the ways to split a model over ranks."""

from dataclasses import dataclass, replace
from functools import partial

from moe_gemm.ops.activations import Activation, ReLU2, SwiGLU
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.route import Routing
from moe_gemm.ops.sharding import engine_shards, format_for_ranks, split_channels, split_evenly

_sigmoid = partial(Routing, "sigmoid")
_SOFTMAX, _PLAIN_SOFTMAX = Routing(), Routing(renormalize=False)
_DEEPSEEK = _sigmoid(scale=2.5, groups=8, top_groups=4)
_DEEPSEEK_V4 = Routing("sqrtsoftplus", scale=1.5)


@dataclass(frozen=True)
class Model:
    """One layer's routed experts, and the rest of its block."""

    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    activation: Activation = SwiGLU()
    router: Routing = _SOFTMAX
    shared_experts: int = 0
    """The shared experts' joint intermediate size, as a multiple of a routed expert's."""
    has_shared_gate: bool = False
    biased: bool = False


MODELS = {
    "deepseek_r1": Model(7168, 2048, 256, 8, SwiGLU(), _DEEPSEEK, 1),
    "deepseek_v2_lite": Model(2048, 1408, 64, 6, SwiGLU(), _PLAIN_SOFTMAX, 2),
    "deepseek_v3": Model(7168, 2048, 256, 8, SwiGLU(), _DEEPSEEK, 1),
    "deepseek_v4_flash": Model(4096, 2048, 256, 6, SwiGLU(limit=10), _DEEPSEEK_V4, 1),
    "deepseek_v4_pro": Model(7168, 3072, 384, 6, SwiGLU(limit=10), _DEEPSEEK_V4, 1),
    "glm_5": Model(6144, 2048, 256, 8, SwiGLU(), _sigmoid(scale=2.5), 1),
    "gpt_oss_120b": Model(2880, 2880, 128, 4, SwiGLU(limit=7, alpha=1.702, beta=1), biased=True),
    "kimi_k2": Model(7168, 2048, 384, 8, SwiGLU(), _sigmoid(scale=2.827), 1),
    "llama4_scout": Model(5120, 8192, 16, 1, SwiGLU(), _sigmoid(renormalize=False), 1),
    "mixtral_8x7b": Model(4096, 14336, 8, 2),
    "nemotron3_nano": Model(2688, 1856, 128, 6, ReLU2(), _sigmoid(scale=2.5), 2),
    "nemotron3_super": Model(1024, 2688, 512, 22, ReLU2(), _sigmoid(scale=5)),
    "nemotron3_ultra": Model(2048, 5120, 512, 22, ReLU2(), _sigmoid(scale=5)),
    "qwen1.5_moe": Model(2048, 1408, 60, 4, SwiGLU(), _PLAIN_SOFTMAX, 4, has_shared_gate=True),
    "qwen3_235b": Model(4096, 1536, 128, 8),
    "qwen3_30b": Model(2048, 768, 128, 8),
    "qwen3_next_80b": Model(2048, 512, 512, 10, SwiGLU(), _SOFTMAX, 1, has_shared_gate=True),
}
PHASES = {"decode": (4, 16, 64, 256), "prefill": (1024, 4096, 16384)}
PARALLEL_MODES = ("DEP", "TEP", "DTP", "TTP")
ENGINE_MODES = {"TP": "TTP", "EP": "TEP"}
"""What vLLM and SGLang call the modes in which every rank has all tokens."""


@dataclass(frozen=True)
class RankShare:
    """One rank's part of a layer."""

    rank: int
    expert_offset: int
    problem: Problem


@dataclass(frozen=True)
class Workload:
    """A model, its split and the global token counts, which every rank sees in full."""

    name: str
    model: Model
    parallel_mode: str
    world_size: int
    token_counts: tuple[int, ...]
    dtype: str
    precision: str
    deterministic: bool
    weights: str = "nvfp4"
    batch_invariant: bool = False
    cuts_like_engines: bool = False
    """Whether channels are shared out as engines do it, and not as `from_checkpoint` does."""

    def shares(self) -> list[RankShare]:
        """The ranks whose work differs."""
        firsts: dict[tuple[int, Problem], RankShare] = {}
        for share in self.all_shares():
            firsts.setdefault((share.expert_offset, share.problem), share)
        return list(firsts.values())

    def all_shares(self) -> list[RankShare]:
        """Every rank's share. Where sizes do not divide, the first ranks get more."""
        model, ranks = self.model, self.world_size
        whole = Problem(
            model.hidden_size,
            model.intermediate_size,
            model.num_experts,
            model.num_experts,
            model.top_k,
            self.dtype,
            model.activation,
            self.precision,
            self.deterministic,
            model.biased,
            self.weights,
            self.batch_invariant,
        )
        if self.parallel_mode.endswith("EP"):
            if ranks > model.num_experts:
                raise ValueError(
                    f"--world_size {ranks} is too large for {self.parallel_mode}: "
                    f"{self.name} has only {model.num_experts} experts to share out"
                )
            return [
                RankShare(rank, experts.start, replace(whole, local_experts=len(experts)))
                for rank, experts in enumerate(split_evenly(model.num_experts, ranks))
            ]
        weights = format_for_ranks(whole.format, model.intermediate_size, ranks)
        runs = split_channels(model.intermediate_size, ranks, weights, "--world_size")
        if self.cuts_like_engines:
            channels, weights = engine_shards(model.intermediate_size, ranks, whole.format)[0]
            runs = [range(channels)] * ranks
        return [
            RankShare(rank, 0, replace(whole, intermediate=len(run), weights=weights.name))
            for rank, run in enumerate(runs)
        ]

    def __str__(self) -> str:
        model = self.model
        return (
            f"{self.name} (H {model.hidden_size}, I {model.intermediate_size}, "
            f"E {model.num_experts}, k {model.top_k}, {model.activation.name}), "
            f"{self.parallel_mode}{self.world_size}, {self.weights} {self.precision}, {self.dtype}"
            + (", deterministic" if self.deterministic else "")
            + (", batch-invariant" if self.batch_invariant else "")
        )
