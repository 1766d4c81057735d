"""Models and ranks made from vLLM's own classes, with no engine. All of it runs in the server."""

import os
import traceback
from contextlib import contextmanager
from copy import deepcopy
from importlib import import_module
from multiprocessing import get_context
from multiprocessing.connection import wait
from pickle import dumps, loads
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from safetensors.torch import load_file

from tests.support.vllm.server import OPTIONS, stop


def on_ranks(count, function, *args, **kwargs):
    """Each rank's result. The ranks are forked, so that vLLM is imported only once."""
    import_module("tests.support.vllm.links")
    import_module("tests.support.vllm.worker")
    stop()

    def run(rank, store, pipe):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), LOCAL_RANK="0", STORE=store)
        try:
            pipe.send_bytes(dumps(function(*args, **kwargs)))
        except BaseException:
            pipe.send_bytes(dumps(RuntimeError(traceback.format_exc())))

    fork = get_context("fork")
    pipes, results = [fork.Pipe(duplex=False) for _ in range(count)], {}
    with TemporaryDirectory() as store:
        ranks = [fork.Process(target=run, args=(r, store, pipes[r][1])) for r in range(count)]
        try:
            for rank in ranks:
                rank.start()
            while waiting := [pipe for pipe, _ in pipes if pipe not in results]:
                pipe, *_ = wait(waiting, timeout=240)
                results[pipe] = loads(pipe.recv_bytes())
                if isinstance(results[pipe], RuntimeError):
                    raise results[pipe]
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
    return [results[pipe] for pipe, _ in pipes]


@contextmanager
def configured(folder, **options):
    """vLLM's configuration and process groups, for this process alone or as one of `on_ranks`."""
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config

    from moe_gemm.integrations.vllm import attachment

    import_module("tests.support.vllm.worker")
    stop()
    rank, count = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    if count > 1:
        options["distributed_executor_backend"] = "external_launcher"
    config = EngineArgs(str(folder), **OPTIONS | options).create_engine_config()
    with (
        set_current_vllm_config(config),
        TemporaryDirectory() as own,
        torch.no_grad(),
        patch.object(attachment, "startup_report", deepcopy(attachment.startup_report)),
    ):
        store = f"file://{os.environ.get('STORE', own)}/ranks"
        distributed.init_distributed_environment(count, rank, store, 0, "gloo")
        try:
            distributed.initialize_model_parallel(config.parallel_config.tensor_parallel_size)
            yield config
        finally:
            distributed.cleanup_dist_env_and_memory()


def load_model(config):
    from vllm.model_executor.model_loader import get_model

    return get_model(vllm_config=config)


def load_experts(config, folder, **options):
    """The first MoE layer alone, for checkpoints whose dense layers vLLM cannot run here."""
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory

    sizes, prefix = config.model_config.hf_config, "model.layers.0.mlp.experts"
    layer = FusedMoEFactory(
        *(sizes.num_experts, 2, sizes.hidden_size, sizes.moe_intermediate_size),
        params_dtype=torch.bfloat16,
        quant_config=config.quant_config,
        prefix=prefix,
        **options,
    )
    tensors = load_file(folder / "model.safetensors").items()
    own = ((k.partition(f"{prefix}.")[2], v) for k, v in tensors if not k.endswith("g_idx"))
    list(layer.load_weights(item for item in own if item[0]))
    return layer


def first_experts(model):
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    return next(module for module in model.modules() if isinstance(module, RoutedExperts))


def run_experts(model, x, ids):
    return first_experts(model).forward_modular(x, torch.ones(ids.shape), ids)


def method_owners(folder, layer_options=None, is_monolithic=False, architecture="", **options):
    """Builds two layers without weights, and gives the packages that would run them."""
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory

    sizes = {"num_experts": 4, "top_k": 2, "hidden_size": 128, "intermediate_size": 128}
    with (
        configured(folder, **options) as config,
        patch("tests.support.vllm.worker.NoKernel.is_monolithic", lambda: is_monolithic),
    ):
        config.model_config._architecture = architecture or config.model_config.architecture
        layers = [
            FusedMoEFactory(
                **sizes | (layer_options or {}),
                params_dtype=torch.bfloat16,
                quant_config=config.quant_config,
                prefix=f"model.layers.{index}.mlp.experts",
            )
            for index in range(2)
        ]
    return {layer.routed_experts.quant_method.apply.__module__.split(".")[0] for layer in layers}
