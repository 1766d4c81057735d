"""Runs vLLM in a process of its own, since importing it for the CPU patches torch."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest.mock import patch

ENVIRONMENT = {
    "MOE_GEMM_VLLM": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # The model runner is the one for GPUs, with its Triton kernels interpreted.
    "VLLM_USE_V2_MODEL_RUNNER": "1",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
OPTIONS = {
    "worker_cls": "tests.support.vllm.worker.Worker",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "compilation_config": {"mode": 0, "custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "enable_prefix_caching": False,
    "max_model_len": 32,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
    "kv_cache_memory_bytes": 1 << 22,
    "gpu_memory_utilization": 0.1,
}
_running = []


class Server:
    """`call` runs a function there, under the calling test's variables."""

    def __init__(self, folder):
        self._log = folder / "log"
        self._log.touch()
        self._process = ProcessPoolExecutor(1, get_context("spawn"), _enter, (folder,))

    def call(self, function, *args, **kwargs):
        variables = {k: v for k, v in os.environ.items() if k.startswith(("MOE_GEMM_", "VLLM_"))}
        job = self._process.submit(_call_under, variables, function, args, kwargs)
        return job.result(timeout=300)

    def take_log(self):
        """All that vLLM has printed since the last time."""
        text = self._log.read_text()
        self._log.write_text("")
        return text

    def close(self):
        self.call(stop)
        self._process.shutdown()


def _enter(folder):
    for name in [name for name in os.environ if name.startswith(("MOE_GEMM_", "VLLM_"))]:
        del os.environ[name]
    os.environ.update(ENVIRONMENT, VLLM_CACHE_ROOT=str(folder), VLLM_CONFIG_ROOT=str(folder))
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)


def _call_under(variables, function, args, kwargs):
    os.environ.update(variables)
    try:
        return function(*args, **kwargs)
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(ENVIRONMENT)


def start(folder, **options):
    from vllm import LLM

    stop()
    _running.append(LLM(str(folder), **OPTIONS | options))


def stop():
    if _running:
        from vllm.distributed import cleanup_dist_env_and_memory

        _running.pop().llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def generate(prompts, tokens):
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    results = _running[0].generate(requests, greedy, use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results]


def on_workers(method, **kwargs):
    return _running[0].collective_rpc(method, kwargs=kwargs)


def run_batched(folder, prompts, tokens):
    """On vLLM's one dispatcher in DeepEP's low-latency format that needs no GPU."""
    from vllm.model_executor.layers.fused_moe.prepare_finalize import batched

    from moe_gemm.integrations.vllm import internals

    def dispatcher(moe, *_, **__):
        return batched.BatchedPrepareAndFinalize(moe.max_num_tokens, moe.num_local_experts, 1, 0)

    with patch.object(internals, "_make_dispatcher", dispatcher):
        start(folder)
    return generate(prompts, tokens)


def attach_to_changed_vllm():
    """Returns whether we attach to a vLLM that passes the experts one more argument."""
    from vllm.model_executor.layers.fused_moe import modular_kernel, routed_experts

    from moe_gemm.integrations.vllm import attachment

    def apply(self, output, hidden_states, expert_gains):
        raise NotImplementedError

    before = routed_experts.RoutedExperts._get_quant_method
    with patch.object(modular_kernel.FusedMoEExpertsModular, "apply", apply):
        attachment.attach.__wrapped__()
    return routed_experts.RoutedExperts._get_quant_method is not before
