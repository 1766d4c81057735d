"""A tiny random model of each type in transformers that has a mixture of experts."""

import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)

AUTO_CLASSES = ("CausalLM", "ImageTextToText", "MultimodalLM", "Seq2SeqLM", "TokenClassification")
HAS_EXPERTS = re.compile(r"@use_experts_implementation|class \w*(Experts|MoE)\(")
BORROWED_DECODER = re.compile(r"CONFIG_MAPPING\[\"(\w+)\"\]\(")
SIZES = {
    64: "hidden_size d_model out_hidden_size embed_dim width text_hidden_size adapter_in_dim "
    "adapter_out_dim adapter_input_size output_dim projector_hidden_size projection_hidden_dim",
    48: "moe_intermediate_size expert_ffn_hidden_size ffn_hidden_size intermediate_size d_ff",
    32: "shared_expert_intermediate_size moe_shared_expert_intermediate_size q_lora_rank "
    "kv_lora_rank o_lora_rank shared_intermediate_size intermediate_size_mlp encoder_ffn_dim "
    "decoder_ffn_dim dense_intermediate_size shared_experts_intermediate_size moe_hidden_size "
    "downsample_hidden_size share_expert_dim projection_intermediate_size",
    16: "head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim index_head_dim kv_channels d_kv "
    "linear_key_head_dim linear_value_head_dim linear_head_dim global_head_dim swa_head_dim",
    4: "num_experts n_routed_experts num_local_experts moe_num_experts num_attention_heads "
    "num_key_value_heads num_heads n_heads index_n_heads linear_num_key_heads num_hidden_layers "
    "linear_num_value_heads linear_num_heads zero_expert_num encoder_attention_heads",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts num_layers "
    "n_layers encoder_layers decoder_layers num_decoder_layers",
    1: "n_group num_expert_group topk_group first_k_dense_replace depth n_shared_experts o_groups",
    96: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
SMALL = {key: size for size, keys in SIZES.items() for key in keys.split()}
"""For whichever of these keys a type has."""
ATTENTION = ["linear_attention", "full_attention"] * 2
SPARSE = ["dense", "sparse", "sparse", "sparse"]


def mrope(*sections):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": rope}


CHANGES = {
    "bailing_hybrid": {"expert_swiglu_limit_list": [0, 0, 0.5, 0]},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": SPARSE},
    "deepseek_v4": {"swiglu_limit": 0.5},
    "doge": {"is_moe": True},
    "dots3_note_text": {"layer_types": ["indexed_attention"] * 4, "head_dim": 32},
    "ernie4_5_vl_moe_text": mrope(3, 3, 2) | {"moe_intermediate_size": [48, 32]},
    "gemma4_text": {"enable_moe_block": True},
    "glm4v_moe_text": mrope(2, 1, 1),
    "glm5_next_text": {"qk_rope_head_dim": 0, "swiglu_limit": 0.5},
    "granitemoehybrid": {"layer_types": ATTENTION},
    "hy_v4_vl_text": mrope(4, 2, 2),
    "inkling_vision": {"n_layers": 4, "patch_size": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": {"layer_types": ATTENTION},
    "kolibri1_1": {"kv_source_layers": [0, 1, 2, 3], "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "mistral4": {"head_dim": 32},
    "mistral_large4_text": {"kv_source_layers": None},
    "muse_spark_audio": {"hidden_sizes": (16, 16, 16, 16)},
    "nllb-moe": {"encoder_sparse_step": 1, "decoder_sparse_step": 1},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen4_exp_text": {
        **dict.fromkeys(("indexer_n_heads", "indexer_kv_heads"), 1),
        **{"indexer_head_dim": 16, "indexer_budget": 16, "indexer_compress_ratio": 4},
    },
    "step3p5": {"sliding_window": 8, "swiglu_limits": [0, 0, 0.5, 1]},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "zaya": {"num_experts_per_tok": 1},
}
"""What else a type needs, by the `model_type` of the config or of a section of it."""


def auto_class(model_type):
    classes = (getattr(transformers, f"AutoModelFor{name}") for name in AUTO_CLASSES)
    config = transformers.CONFIG_MAPPING[model_type]
    return next((auto for auto in classes if config in auto._model_mapping), None)


def moe_types():
    """Those with experts of their own, and the wrappers whose default decoder has some."""
    models = Path(transformers.__file__).parent / "models"

    def source(model_type, kind):
        files = (models / model_type_to_module_name(model_type)).glob(f"{kind}_*.py")
        return "".join(file.read_text() for file in files)

    own = {name for name in CONFIG_MAPPING_NAMES if HAS_EXPERTS.search(source(name, "modeling"))}
    wrappers = {
        name
        for name in CONFIG_MAPPING_NAMES
        if own & set(BORROWED_DECODER.findall(source(name, "configuration")))
    }
    return sorted(filter(auto_class, own | wrappers))


def shrunk(config):
    """The arguments for a small config of the same kind."""
    values, layers = {}, getattr(config, "num_hidden_layers", None)
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            values[key] = shrunk(value) | (
                {"model_type": value.model_type} if value.model_type else {}
            )
        elif key in SMALL and not isinstance(value, list | tuple):
            values[key] = SMALL[key]
        elif key in ("pad_token_id", "bos_token_id", "eos_token_id"):
            values[key] = 0
        elif isinstance(value, list) and len(value) == layers:
            values[key] = value[:2] + value[-2:]
    return values | CHANGES.get(config.model_type, {})


def tiny_model(model_type):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type, **shrunk(transformers.AutoConfig.for_model(model_type))
    )
    with torch.device("meta"):
        size = auto_class(model_type).from_config(config).num_parameters()
    assert size < 3e7, f"{model_type} needs a line in CHANGES: it has {size} parameters"
    return auto_class(model_type).from_config(config, dtype=torch.bfloat16).eval()
