"""Tiny transformers models. All have the same experts, so that a GPU compiles few kernels."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY, HIDDEN, INTERMEDIATE, EXPERTS = 48, 64, 48, 4
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
SIGMOID_ROUTER = {"n_routed_experts": EXPERTS, "n_group": 1, "topk_group": 1}
FAMILIES = {
    "qwen3_moe": {
        "num_experts": EXPERTS,
        "moe_intermediate_size": INTERMEDIATE,
        "head_dim": 16,
        "norm_topk_prob": True,
    },
    "deepseek_v3": {
        **SIGMOID_ROUTER,
        "moe_intermediate_size": INTERMEDIATE,
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 32,
    },
    "granitemoe": {"num_local_experts": EXPERTS, "intermediate_size": 64},
    "mixtral": {"num_local_experts": EXPERTS, "tie_word_embeddings": True},
    "nemotron_h": {
        **SIGMOID_ROUTER,
        "moe_intermediate_size": INTERMEDIATE,
        "moe_shared_expert_intermediate_size": 32,
        "moe_latent_size": 32,
        "head_dim": 16,
        "layers_block_type": ["attention", "moe"],
    },
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 16, "num_hidden_layers": 1},
    "deepseek_v4": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": INTERMEDIATE,
        "num_hidden_layers": 1,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "q_lora_rank": 32,
        "o_lora_rank": 32,
        "o_groups": 1,
        "layer_types": ["sliding_attention"],
        "mlp_layer_types": ["moe"],
    },
}


def random_model(family, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **COMMON | FAMILIES[family] | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("bias"):
            tensor.normal_(0, 0.1)
    return model
