"""No command lets a file's text steer the terminal."""

import argparse
import json
import sys
import warnings

import pytest
import torch
from safetensors.torch import save_file

from autotune.support.command_line import run_command
from moe_gemm.cli import main as cli
from tests.support.scripted import command, row, shape, write_csv

STEERING = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e"
SPELT = r"\x1b]0;title\x07\x1b[2J\x9b31m\u202e"


def run(function):
    parser = argparse.ArgumentParser(prog="toy")
    parser.set_defaults(run=lambda _: function() or 0)
    return run_command(parser, [])


def assert_escaped(capsys):
    text = "".join(capsys.readouterr())
    assert SPELT in text
    assert text.replace("\n", "").isprintable()


def test_results_warnings_and_errors_are_escaped(capsys):
    def fail():
        print(STEERING, "\rover")
        sys.stderr.write(warnings.formatwarning(STEERING, UserWarning, "file", 1))
        raise ValueError(STEERING + "\udc80")

    assert run(fail) == 2
    out, err = capsys.readouterr()
    assert out == SPELT + " \\rover\n"
    assert err.count(SPELT) == 2 and err.endswith("\\udc80\n")


def test_any_language_and_the_moves_of_a_progress_bar_are_left_alone(capsys):
    text = "\tµs 模型 نمی\u200cشود\u00a0🙂\n"

    def write():
        print(text, end="")
        for part in ("\r50%", "\x1b[A\x1b[A", "\r\x1b[Aup"):
            sys.stderr.write(part)

    assert run(write) == 0
    assert capsys.readouterr() == (text, "\r50%\x1b[A\x1b[A\r\\x1b[Aup")


@pytest.mark.parametrize("column", ["tactic", "device", "build"])
def test_a_tables_cell(tmp_path, capsys, column):
    command("audit", write_csv(tmp_path / "table.csv", [row(**{column: f"a{STEERING}"})]))
    assert_escaped(capsys)


def test_a_recorded_shape(tmp_path, capsys):
    shapes = write_csv(tmp_path / "shapes.csv", [shape(device=f"a{STEERING}")])
    assert command("tune", shapes, "-o", tmp_path / "table.csv") == 2
    assert_escaped(capsys)


def test_a_tensors_name(tmp_path, capsys):
    name = f"model{STEERING}.layers.0.mlp.experts.0.up_proj.weight"
    save_file({name: torch.zeros(16, 16, dtype=torch.bfloat16)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"hidden_act": "silu"}))
    assert cli.main(["check", str(tmp_path)]) != 0
    assert_escaped(capsys)
