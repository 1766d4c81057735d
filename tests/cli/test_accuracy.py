import math
import random
import re

import pytest
import torch

from moe_gemm import load_pretrained
from moe_gemm.cli import main as cli
from moe_gemm.formats.registry import MAIN_FORMATS
from moe_gemm.integrations.transformers.scoring import Scorer
from tests.checkpoint.folders import EXPORTS

transformers = pytest.importorskip("transformers")
import tokenizers  # noqa: E402

from tests.checkpoint.models import VOCABULARY, random_model  # noqa: E402

TOKENS = random.Random(0).choices(range(VOCABULARY), k=200)
SMALL = ("--tokens", 128, "--window", 32, "--batch", 3)


def add_tokenizer(folder):
    """The word `w7` is token 7."""
    words = {f"w{token}": token for token in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    random_model("mixtral", intermediate_size=160).save_pretrained(folder)
    return add_tokenizer(folder)


@pytest.fixture
def text(tmp_path):
    lines = (" ".join(f"w{token}" for token in TOKENS[i : i + 50]) for i in range(0, 200, 50))
    (tmp_path / "text.txt").write_text(" \n ".join(lines))
    return tmp_path / "text.txt"


@pytest.fixture
def accuracy(capsys):
    def run(*arguments, device="cpu"):
        status = cli.main(["accuracy", *map(str, (*arguments, *SMALL, "--device", device))])
        out, err = capsys.readouterr()
        rows = [re.split(r" *\| *", line)[1:-1] for line in out.splitlines() if line[:2] == "| "]
        return status, {(row[0], row[1]): row[2:] for row in rows[1:]}, out + err

    return run


def test_every_format_and_precision_is_scored(accuracy, model, text):
    status, rows, output = accuracy(model, text)
    assert status == 0
    assert rows.keys() == {
        (name, p) for name, each in MAIN_FORMATS.items() for p in each.precisions
    }
    assert rows["bf16", "bf16"][1] == "reference"
    divergence = {key: float(cells[2]) for key, cells in rows.items() if cells[2]}
    order = [("fp8", "w8a16"), ("nvfp4", "w4a16"), ("nvfp4", "w4a4")]
    assert 0 < divergence[order[0]] < divergence[order[1]] < divergence[order[2]]
    assert divergence["fp12", "w12a16"] < divergence[order[0]] < divergence["int4", "w4a16"]
    assert f"scoring [{len(rows) + 1}/{len(rows) + 1}]" in output


def test_the_figures_are_those_of_the_loaded_models(accuracy, model, tmp_path):
    (text := tmp_path / "one line.txt").write_text(" ".join(f"w{token}" for token in TOKENS))
    _, rows, _ = accuracy(model, text, "--weights", "mxfp4", "--precision", "w4a8")
    inputs, targets = (torch.tensor(TOKENS[i : i + 128]).view(4, 32) for i in (0, 1))
    reference, rounded = (
        load_pretrained(model, device="cpu", **options)(inputs).logits.double().log_softmax(2)
        for options in ({}, {"quantize": "mxfp4", "precision": "w4a8"})
    )
    for key, logs in ((("bf16", "bf16"), reference), (("mxfp4", "w4a8"), rounded)):
        perplexity = math.exp(-logs.gather(2, targets[..., None]).mean())
        assert float(rows[key][0]) == pytest.approx(perplexity, rel=1e-3)
    divergence = (reference.exp() * (reference - rounded)).sum(2).mean()
    assert float(rows["mxfp4", "w4a8"][2]) == pytest.approx(float(divergence), abs=1e-4)


def test_w4a4_is_calibrated_on_other_text(accuracy, model, tmp_path, monkeypatch):
    seen, calibrate = [], Scorer.calibrate

    def record(scorer, windows):
        seen.append(windows.inputs.flatten().tolist())
        calibrate(scorer, windows)

    monkeypatch.setattr(Scorer, "calibrate", record)
    (text := tmp_path / "one line.txt").write_text(" ".join(f"w{token}" for token in TOKENS))
    (other := tmp_path / "other.txt").write_text("w5 " * 40)
    for more in ((), ("--calibration", other)):
        assert accuracy(model, text, "--precision", "w4a4", *more)[0] == 0
    assert seen == [TOKENS[129:161], [5] * 32]
    status, _, output = accuracy(model, text, "--calibration", text)
    assert status == 2
    assert "must be other text" in output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_saved_on_windows_scores_the_same(accuracy, model, text, encoding):
    expected = accuracy(model, text, "--weights", "bf16")[1]
    text.write_text(text.read_text() + "\n\n", encoding, newline="\r\n")
    assert accuracy(model, text, "--weights", "bf16")[1] == expected


def test_a_quantised_checkpoint_is_its_own_reference(accuracy, text, tmp_path):
    for file in (EXPORTS / "qwen3_modelopt").iterdir():
        (tmp_path / file.name).symlink_to(file)
    _, rows, output = accuracy(add_tokenizer(tmp_path), text)
    assert list(rows) == [("nvfp4", "w4a16"), ("nvfp4", "w4a8"), ("nvfp4", "w4a4")]
    assert rows["nvfp4", "w4a16"][1] == "reference"
    assert "calibrated on" not in output


@pytest.mark.hopper
def test_it_runs_on_the_kernels(accuracy, model, text):
    flags = "--weights", "nvfp4", "--precision", "w4a16"
    _, on_cpu, _ = accuracy(model, text, *flags)
    _, on_gpu, output = accuracy(model, text, *flags, device="cuda")
    assert "nvfp4 w4a16 on cutedsl" in output
    for key, cells in on_cpu.items():
        assert float(on_gpu[key][0]) == pytest.approx(float(cells[0]), rel=0.02)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b" \n", (), "has no text"),
        (b"w1 w2", (), "has 2 tokens, and at least 10 are needed"),
        (b"w1 \xe9", (), "is not UTF-8 text"),
        (b"w1 " * 20, ("--weights", "fp8", "--precision", "w4a4"), "none of fp8 runs as w4a4"),
    ],
)
def test_bad_input_is_named(accuracy, model, text, content, flags, message):
    text.write_bytes(content)
    status, _, output = accuracy(model, text, *flags)
    assert status == 2
    assert message in output


def test_a_folder_needs_a_tokenizer(accuracy, text):
    status, _, output = accuracy(EXPORTS / "qwen3_modelopt", text)
    assert status == 2
    assert "has no tokenizer" in output
