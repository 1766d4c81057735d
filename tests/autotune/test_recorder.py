import builtins
import io
import os

import pytest
import torch

import autotune
from autotune import Tuner
from autotune.tables import recorder
from autotune.tables.shapes import read_shapes, recorded_files
from tests.support.cases import run_python
from tests.support.toy import B_WINS, ToyRunner

HEADER = "format,op,arch,device,sm_count,width,fused,tokens"
LINE = "1,toy,sm_90,Test Card,132,64,true,8"
SHAPES = f"{HEADER}\n{LINE}\n"


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / "recorded"
    recorder.waiting.clear()


@pytest.fixture
def tuner(tmp_path, folder):
    return Tuner(tmp_path / "tuned.csv", record_dir=folder, timer=B_WINS)


def recorded(folder):
    return [key for path in recorded_files([folder]) for key in read_shapes(path)]


def test_each_miss_is_recorded_once_as_the_tuner_reads_it(tuner, folder):
    with autotune.tuning():
        tuner.choose(ToyRunner(tokens=64))
    tuner.choose(ToyRunner(tokens=64))
    tuner.lookup(ToyRunner(tokens=32))
    assert not folder.exists()
    for tokens in (5, 8, 7):
        tuner.choose(ToyRunner(tokens=tokens))
    assert [path.read_text() for path in folder.iterdir()] == [SHAPES]
    odd = ToyRunner(label='=1, "2"')
    tuner.choose(odd)
    assert set(recorded(folder)) == {ToyRunner().key, odd.key}
    assert any("'=1" in path.read_text() for path in folder.iterdir())


def test_nothing_is_recorded_by_default(tmp_path):
    before = set(tmp_path.rglob("*"))
    Tuner(tmp_path / "tuned.csv").choose(ToyRunner())
    assert (set(tmp_path.rglob("*")), recorder.waiting) == (before, {})


def test_a_miss_during_capture_waits(tuner, folder, monkeypatch):
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        for module, name in ((io, "open"), (builtins, "open"), (os, "mkdir"), (os, "stat")):
            capture.setattr(module, name, None)
        tuner.choose(ToyRunner())
        tuner.choose(ToyRunner(tokens=16))
    assert not folder.exists()
    recorder.flush()
    assert recorded(folder) == [ToyRunner().key, ToyRunner(tokens=16).key]


def test_a_folder_that_cannot_be_written_is_named_once_and_tried_later(
    tuner, folder, monkeypatch, caplog
):
    folder.touch()
    for tokens in (8, 16):
        assert tuner.choose(ToyRunner(tokens=tokens)).source == "default"
    assert [f"cannot record in {folder}" in message for message in caplog.messages] == [True]
    folder.unlink()
    tuner.choose(ToyRunner())
    assert not folder.exists()
    monkeypatch.setattr(recorder._recorder, "retry_at", 0.0)
    tuner.choose(ToyRunner())
    assert len(recorded(folder)) == 2


def test_a_file_that_was_moved_away_begins_again_with_a_header(tuner, folder):
    tuner.choose(ToyRunner(tokens=16))
    next(folder.iterdir()).unlink()
    tuner.choose(ToyRunner())
    assert [path.read_text() for path in folder.iterdir()] == [SHAPES]


PROCESSES = """
import os, resource, sys
from pathlib import Path
from autotune import Tuner
from tests.support.toy import ToyRunner

folder = Path(sys.argv[1])
tuner = Tuner(folder / "absent", record_dir=folder)
tuner.choose(ToyRunner())
for child in range(4):
    if not os.fork():
        for width in range(64, 114):
            tuner.choose(ToyRunner(width=width))
        os._exit(0)
assert [os.wait()[1] for _ in range(4)] == [0] * 4

# The disk fills up in the middle of a line.
before = {path: path.read_bytes() for path in folder.iterdir()}
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (min(map(len, before.values())) + 10, limits[1]))
tuner.choose(ToyRunner(width=7))
assert before == {path: path.read_bytes() for path in folder.iterdir()}
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
"""


def test_processes_write_whole_lines_and_what_a_full_disk_held_back_is_written_at_exit(folder):
    run_python("-c", PROCESSES, folder, OMP_NUM_THREADS="1")
    files = sorted((read_shapes(path) for path in folder.iterdir()), key=len)
    assert [len(shapes) for shapes in files] == [2, 50, 50, 50, 50]
    assert ToyRunner(width=7).key in files[0]


@pytest.mark.parametrize(
    "data",
    [
        SHAPES.encode("utf-8-sig"),
        SHAPES.replace(",", ";").replace("64", "64,0").replace("\n", "\r\n").encode(),
        f"Shapes,,\n\n{HEADER.title()},Notes\n,,\n{LINE.replace('true', 'TRUE')},hot\n".encode(),
        "\n".join(",".join(line.split(",")[::-1]) for line in (HEADER, LINE)).encode(),
        (2 * SHAPES).encode(),
    ],
)
def test_shapes_are_read_however_a_spreadsheet_saved_them(tmp_path, data):
    (tmp_path / "shapes.csv").write_bytes(data)
    assert recorded(tmp_path) == [ToyRunner().key]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (LINE.replace("64", "7.168"), "width is '7.168'"),
        ("2" + LINE[1:], "format is 2, and this version reads up to 1"),
        (LINE[:-1], "tokens is blank"),
    ],
)
def test_a_bad_shape_is_refused_with_file_line_and_cause(tmp_path, line, cause):
    (tmp_path / "shapes.csv").write_text(f"{SHAPES}{line}\n")
    with pytest.raises(ValueError, match=f"shapes.csv has damaged lines:\n  line 3: {cause}"):
        recorded(tmp_path)
