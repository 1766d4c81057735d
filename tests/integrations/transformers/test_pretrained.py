import copy
import json
import re
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from bench_moe import generate
from moe_gemm import FusedMoE, load_pretrained, quantize_nvfp4
from moe_gemm.checkpoint.dense import sort_tensors
from moe_gemm.checkpoint.projection import Projection
from moe_gemm.checkpoint.readers.registry import reader_for
from moe_gemm.checkpoint.source import Checkpoint
from moe_gemm.formats.registry import FORMATS
from moe_gemm.integrations.transformers import library
from tests.checkpoint.folders import (
    EXPORTS,
    FORMAT_OF_EXPORT,
    compressed_tensors,
    digest,
    modelopt,
    read_all,
    save,
)
from tests.support import reference
from tests.support.cases import ROOT

transformers = pytest.importorskip("transformers")
from tests.checkpoint.models import (  # noqa: E402
    VOCABULARY,
    random_model,
)

TOKENS = torch.randint(VOCABULARY, (2, 16), generator=torch.Generator().manual_seed(0))
LINEAR = re.compile(r"(_proj\w*|\.w[123])\.weight$")
Q_PROJ = "model.layers.0.self_attn.q_proj"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def plain_model(folder, config, tensors, dtype):
    """transformers alone, with its eager experts."""
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    return transformers.AutoModelForCausalLM.from_pretrained(
        save(folder, tensors, config), dtype=dtype, experts_implementation="eager"
    )


def quantized(folder, family, form, only=LINEAR):
    """Saves a random model as NVFP4, and returns its dequantised tensors."""
    random_model(family).save_pretrained(folder)
    stored, values = {}, read_all(folder)
    for name, tensor in values.items():
        if only.search(name):
            matrix = quantize_nvfp4(tensor)
            stored |= form(name.removesuffix(".weight"), matrix)
            values[name] = reference.decode(matrix.codes, matrix.block_scales, matrix.global_scale)
        else:
            stored[name] = tensor
    save(folder, stored, config_of(folder))
    return {name: tensor.float() for name, tensor in values.items()}


def dequantized_by_tool(name):
    values = {
        key: tensor
        for key, tensor in read_all(EXPORTS / name).items()
        if tensor.dtype == torch.bfloat16
    }
    for module, tensor in load_file(EXPORTS / f"{name}.dequantized.safetensors").items():
        values |= {module: tensor.mT} if tensor.ndim == 3 else {f"{module}.weight": tensor}
    return values


def experts_in(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


@torch.no_grad()
def logits_and_ids(model, forced_ids=None):
    """Each layer's router is overruled for the few tokens where it differs from `forced_ids`."""
    routes = []

    def route(_, arguments):
        x, ids, weights = arguments
        routes.append((ids.cpu(), weights.cpu()))
        if forced_ids is None:
            return None
        wanted_ids, wanted_weights = (t.to(x.device) for t in forced_ids[len(routes) - 1])
        differs = (ids.sort().values != wanted_ids.sort().values).any(1, keepdim=True)
        assert differs.float().mean() <= 0.2
        return x, wanted_ids.where(differs, ids), wanted_weights.to(weights).where(differs, weights)

    hooks = [module.register_forward_pre_hook(route) for module in experts_in(model)]
    logits = model(TOKENS.to(model.device), use_cache=False).logits.flatten(0, 1).cpu().double()
    for hook in hooks:
        hook.remove()
    return logits, routes


def assert_within_bf16_error(model, folder, config, values):
    """As near to float32 as transformers' own bfloat16 is.

    Any rounding can flip a near-tie in a router, and then no tolerance means anything.
    """
    exact, routes = logits_and_ids(plain_model(folder, config, values, torch.float32))
    theirs = plain_model(folder, config, values, torch.bfloat16).to(model.device)
    our_errors, their_errors = (
        (logits_and_ids(candidate, routes)[0] - exact).norm(dim=1) / exact.norm(dim=1)
        for candidate in (model, theirs)
    )
    assert their_errors.mean() <= 0.03  # or the comparison would prove little
    assert our_errors.mean() <= 1.5 * their_errors.mean()
    assert our_errors.max() <= 2 * their_errors.max()


def assert_runs_on_ours(model, device, layers):
    backend = "cutedsl" if device == "cuda" else "torch"
    assert [(type(m), m.backend) for m in experts_in(model)] == [(FusedMoE, backend)] * layers


@pytest.mark.parametrize("name", ["qwen3_modelopt", "qwen3_llm_compressor"])
def test_qwen3_exports_give_transformers_logits(device, tmp_path, name):
    model = load_pretrained(EXPORTS / name, device=device)
    assert_runs_on_ours(model, device, 2)
    assert_within_bf16_error(model, tmp_path, config_of(EXPORTS / name), dequantized_by_tool(name))


def test_a_gpt_oss_export_gives_transformers_logits(tmp_path):
    name = "gpt_oss_modelopt"
    model = load_pretrained(EXPORTS / name, device="cpu")
    assert_within_bf16_error(model, tmp_path, config_of(EXPORTS / name), dequantized_by_tool(name))


def test_deepseek_v3_gives_transformers_logits(device, folder, tmp_path):
    values = quantized(folder, "deepseek_v3", modelopt)
    model = load_pretrained(folder, device=device)
    assert_runs_on_ours(model, device, 2)
    assert_within_bf16_error(model, tmp_path, config_of(folder), values)


@pytest.mark.parametrize(("family", "layers"), [("mixtral", 2), ("nemotron_h", 1)])
def test_renamed_families_give_transformers_logits(folder, tmp_path, family, layers):
    values = quantized(folder, family, compressed_tensors)
    model = load_pretrained(folder, device="cpu")
    assert_runs_on_ours(model, "cpu", layers)
    assert_within_bf16_error(model, tmp_path, config_of(folder), values)


@pytest.mark.parametrize(("name", "weights"), FORMAT_OF_EXPORT.items())
def test_the_other_exports_give_transformers_logits(tmp_path, name, weights):
    """The values are the reader's, but each must have the digest of the tool's own."""
    checkpoint, values = Checkpoint(EXPORTS / name), read_all(EXPORTS / name)
    theirs = json.loads((EXPORTS / f"{name}.dequantized.json").read_text())
    for stem, (dtype, expected) in theirs.items():
        names = {key[len(stem) + 1 :]: key for key in values if re.match(rf"{stem}[._]", key)}
        names.pop("bias", None)
        stack = 4 if "blocks" in names else None
        stored = Projection(
            checkpoint.files,
            f"{stem}.",
            names,
            stack,
            scheme=checkpoint.config.quantization.of_stored(stem),
        )
        readers = [reader_for(stored, e) for e in (range(stack) if stack else [None])]
        matrices = torch.stack([reader.values(torch.device("cpu")) for reader in readers])
        assert digest(matrices.to(getattr(torch, dtype.removeprefix("torch.")))) == expected
        values = {key: tensor for key, tensor in values.items() if key not in names.values()}
        values |= {stem: matrices.mT} if stack else {f"{stem}.weight": matrices[0]}
    precision = FORMATS[weights].auto_precisions[-1]
    model = load_pretrained(EXPORTS / name, device="cpu", precision=precision)
    assert [(type(m), m.precision) for m in experts_in(model)] == [(FusedMoE, precision)]
    assert_within_bf16_error(model, tmp_path, config_of(EXPORTS / name), values)


@pytest.mark.parametrize("weights", ["mxfp4", "fp8_channel"])
def test_quantize_names_a_format(folder, weights):
    random_model("granitemoe").save_pretrained(folder)
    for layer in experts_in(load_pretrained(folder, device="cpu", quantize=weights)):
        state, parts = layer.state_dict(), FORMATS[weights].part_names
        assert FORMATS[weights].holds(FORMATS[weights].from_parts(state[f"up.{p}"] for p in parts))


def test_a_name_on_the_hub_is_downloaded(monkeypatch):
    def download(name, **_):
        if name != "someone/tiny":
            raise OSError("404 Client Error.\nRepository Not Found")
        return str(EXPORTS / "qwen3_modelopt")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert_runs_on_ours(load_pretrained("someone/tiny", device="cpu"), "cpu", 2)
    with pytest.raises(FileNotFoundError, match=r"someone/other is not a local folder.* Hub: 404"):
        load_pretrained("someone/other", device="cpu")


def test_generate_follows_the_logits_and_the_generation_config(device, folder):
    shutil.copytree(EXPORTS / "qwen3_modelopt", folder)
    (folder / "generation_config.json").write_text('{"max_new_tokens": 4}')
    model = load_pretrained(folder, device=device)
    tokens = model.generate(TOKENS[:, :12].to(device))
    assert tokens.shape == (2, 16)
    logits = model(tokens).logits[:, 11:-1].float()
    shortfall = logits.amax(-1) - logits.gather(-1, tokens[:, 12:, None])[..., 0]
    assert shortfall.median() == 0


@pytest.mark.parametrize("text", ['{"top_k": 4,}', '{"max_new_tokens": -1}', "[]"])
def test_a_damaged_generation_config_fails_check_and_loading_alike(folder, check, text):
    shutil.copytree(EXPORTS / "qwen3_modelopt", folder)
    (folder / "generation_config.json").write_text(text)
    with pytest.raises(ValueError, match=r"cannot use .*generation_config\.json") as error:
        load_pretrained(folder, device="cpu")
    assert check(folder)[0] == [str(error.value)]


def test_the_experts_are_never_allocated_in_bfloat16(monkeypatch):
    sizes, load_state = [], library.load_state

    def record(*arguments):
        model = load_state(*arguments)
        for module in experts_in(model):
            sizes.extend(tensor.untyped_storage().nbytes() for tensor in module.parameters())
        return model

    monkeypatch.setattr(library, "load_state", record)
    load_pretrained(EXPORTS / "qwen3_modelopt", device="cpu")
    assert sizes == [2] * 4


def test_options_reach_every_layer():
    folder = EXPORTS / "qwen3_llm_compressor"
    model = load_pretrained(folder, device="cpu", dtype=torch.float16, precision="w4a4")
    assert [module.precision for module in experts_in(model)] == ["w4a4"] * 2
    assert model(TOKENS).logits.dtype == torch.float16


def test_float_experts_are_quantised_only_on_request(folder, tmp_path):
    random_model("qwen3_moe").save_pretrained(folder)
    model = load_pretrained(folder, device="cpu")
    assert [module.precision for module in experts_in(model)] == ["bf16"] * 2
    assert_within_bf16_error(model, tmp_path, config_of(folder), read_all(folder))
    with pytest.raises(ValueError, match="pass a format's name"):
        load_pretrained(folder, device="cpu", precision="w4a16")
    values = quantized(tmp_path / "nvfp4", "qwen3_moe", modelopt, re.compile(r"\.experts\."))
    model = load_pretrained(folder, device="cpu", quantize=True)
    assert_within_bf16_error(model, tmp_path, config_of(folder), values)


def test_an_unquantised_layer_is_ours_unless_the_precision_rules_it_out(folder, tmp_path):
    values = quantized(folder, "qwen3_moe", modelopt, re.compile(r"1\.mlp\.experts\."))
    model = load_pretrained(folder, device="cpu")
    assert [module.precision for module in experts_in(model)] == ["bf16", "w4a16"]
    with pytest.warns(UserWarning, match="layers.0.mlp.experts: not quantised"):
        model = load_pretrained(folder, device="cpu", precision="w4a16")
    assert [isinstance(module, FusedMoE) for module in experts_in(model)] == [False, True]
    assert_within_bf16_error(model, tmp_path, config_of(folder), values)


def edited_export(folder, changes, config_changes=None):
    source = EXPORTS / "qwen3_modelopt"
    tensors = {name: t for name, t in (read_all(source) | changes).items() if t is not None}
    return save(folder, tensors, config_of(source) | (config_changes or {}))


@pytest.mark.parametrize(
    ("part", "scales", "per_value"),
    [
        ("weight_scale", torch.tensor(0.5), torch.tensor(0.5)),
        ("weight_scale", 2 ** -torch.arange(192.0)[:, None].remainder(5), None),
        (
            "weight_scale_inv",
            torch.tensor([[0.5], [4]]),
            torch.tensor([[0.5]] * 128 + [[4]] * 64),
        ),
    ],
)
def test_fp8_linears_are_dequantised(folder, part, scales, per_value):
    weight = torch.randn(192, 64).to(torch.float8_e4m3fn)
    changes = {
        "lm_head.weight": weight,
        f"lm_head.{part}": scales,
        "model.embed_tokens.weight": torch.ones(192, 64),
        "model.layers.0.self_attn.k_proj.k_scale": torch.tensor(1.0),
    }
    model = load_pretrained(edited_export(folder, changes, {"vocab_size": 192}), device="cpu")
    expected = weight.float() * (scales if per_value is None else per_value)
    assert torch.equal(model.lm_head.weight.float(), expected)


@pytest.mark.parametrize(
    ("changes", "config", "message"),
    [
        ({"model.norm.weight": None}, {}, "lacks model.norm.weight"),
        ({"model.norm.weight": torch.ones(3)}, {}, r"model.norm.weight must have shape \[64\]"),
        ({f"{Q_PROJ}.weight_scale": None}, {}, f"{Q_PROJ}.weight_scale is missing"),
        ({f"{Q_PROJ}.pre_quant_scale": torch.ones(64)}, {}, "pre_quant_scale belongs to AWQ"),
        ({"lm_head.weight": torch.ones(48, 32).byte()}, {}, "lm_head.weight_scale is missing"),
        ({}, {"num_hidden_layers": 3}, "layer 2 has no experts"),
        ({}, {"num_hidden_layers": 10**9}, "config.json calls for 1000000000 layers"),
        ({}, {"num_experts": 10**9}, "config.json: num_experts is 1000000000"),
        ({}, {"moe_intermediate_size": 32}, r"config.json calls for \[4, 64, 32\]"),
        ({}, {"hidden_size": None}, r"(?s)cannot use .*config.json.*hidden_size"),
        ({}, {"swiglu_limit": 7}, "experts does not compute SwiGLU"),
        ({}, {"model_type": "qwen3"}, "Qwen3ForCausalLM has no experts"),
    ],
)
def test_nothing_is_made_up_or_dropped(folder, check, changes, config, message):
    with pytest.raises(ValueError, match=message):
        load_pretrained(edited_export(folder, changes, config), device="cpu")
    assert re.search(message, check(folder)[1])


@pytest.mark.parametrize("options", [{}, {"quantize": "nvfp4"}])
def test_a_save_that_would_not_load_writes_nothing(folder, tmp_path, options):
    random_model("qwen3_moe").save_pretrained(folder)
    model = load_pretrained(folder, device="cpu", **options)
    for module in (model, model.model, copy.deepcopy(model)):
        with pytest.raises(ValueError, match=r"cannot be saved .* state_dict"):
            module.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    "unused",
    [
        {"visual.proj.weight": torch.ones(8, 8).to(torch.float8_e4m3fn)},
        {"visual.proj.weight": torch.ones(8, 8).char(), "visual.proj.weight_scale": torch.ones(8)},
        {"model.layers.0.self_attn.attn.weight_scale": torch.ones(1)},
        {f"{Q_PROJ}.output_scale": torch.ones(1)},
        {"model.layers.0.self_attn.kv_fake_quantizer.qscale_act": torch.ones(1)},
    ],
)
def test_what_the_model_never_uses_is_no_fault(folder, check, unused):
    expected = load_pretrained(EXPORTS / "qwen3_modelopt", device="cpu")(TOKENS).logits
    model = load_pretrained(edited_export(folder, unused), device="cpu")
    assert torch.equal(model(TOKENS).logits, expected)
    assert not check(folder)[0]


def test_the_pieces_of_a_table_share_the_scale_beside_them(folder):
    codes, table = torch.randn(2, 5, 8).to(torch.float8_e4m3fn), "model.ngram_embedding"
    tensors = {f"{table}.shard_{index}.weight": piece for index, piece in enumerate(codes)}
    checkpoint = Checkpoint(save(folder, tensors | {f"{table}.weight_scale": torch.tensor([0.25])}))
    plain, pieces = sort_tensors(checkpoint.files, checkpoint.config, checkpoint.files.names)
    values = [reader_for(piece).values(torch.device("cpu")) for piece in pieces]
    assert not plain
    assert torch.equal(torch.stack(values), codes.float() / 4)


def test_without_transformers_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="`transformers` extra"):
        load_pretrained(EXPORTS / "qwen3_modelopt")


def test_the_documented_example_runs(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/guide/transformers.md").read_text()
    (example,) = (b for b in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "torch" in b)
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    exec(example, {})
    assert len(json.loads(capsys.readouterr().out.splitlines()[-1])) == 12


def test_the_benchmark_has_a_cpu_mode(capsys):
    generate.main(["--tiny"])
    out = capsys.readouterr().out
    theirs, ours = (float(size) for size in re.findall(r"experts ([\d.e-]+) GiB", out))
    assert ours / theirs == pytest.approx(0.5625 / 2, rel=0.01)
    assert out.count("tokens/s") == 6
