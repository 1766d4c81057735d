"""vLLM's modes that ask something of the layer: batch invariance, and two-batch overlap."""

from unittest.mock import DEFAULT, patch

import torch

from moe_gemm import FusedMoE
from tests.support.vllm.models import EXPORTS, layer_output, routed_tokens
from tests.support.vllm.ranks import configured, first_experts, load_model, run_experts

MODELOPT = EXPORTS / "qwen3_modelopt"
X, IDS = routed_tokens(16, 64)


def run_alone_and_together():
    with configured(MODELOPT) as config:
        model = load_model(config)
        layer = first_experts(model).quant_method.moe_kernel.fused_experts.layer
        key = layer.explain(1, 2)["layer"]["key"]
        return key, run_experts(model, X[3:4], IDS[3:4]), run_experts(model, X, IDS)


def test_batch_invariant_mode_builds_such_a_layer(server, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    key, alone, together = server.call(run_alone_and_together)
    layer = FusedMoE.from_checkpoint(MODELOPT, 0, device="cpu", batch_invariant=True)
    assert key == layer.explain(1, 2)["layer"]["key"]
    assert torch.equal(alone[0], together[3])
    assert torch.equal(together, layer_output(MODELOPT, X, IDS, batch_invariant=True))


def sms_with_and_without_overlap():
    from vllm.v1.worker import ubatch_utils, ubatching

    with (
        configured(MODELOPT) as config,
        patch.object(config.parallel_config, "enable_dbo", True),
        # vLLM's own class divides the SMs of a pretended H100.
        patch.multiple(ubatch_utils, num_compute_units=lambda _: 132, current_platform=DEFAULT),
        patch.object(torch.accelerator, "current_device_index"),
        patch.object(FusedMoE, "forward", autospec=True, side_effect=FusedMoE.forward) as calls,
    ):
        model = load_model(config)
        run_experts(model, X, IDS)
        experts, out = first_experts(model).quant_method.moe_kernel.fused_experts, X.clone()
        # A microbatch's thread is in this table. The stock dispatcher would refuse to run in one.
        with patch.dict(ubatching._THREAD_ID_TO_CONTEXT, {0: 0}):
            experts.apply(out, X, None, None, IDS.float(), IDS, *[None] * 8, False)
    return [call.kwargs["max_sms"] for call in calls.call_args_list]


def test_overlapped_batches_leave_sms_for_communication(server, monkeypatch):
    monkeypatch.setenv("VLLM_DBO_COMM_SMS", "24")
    assert server.call(sms_with_and_without_overlap) == [None, 108]
