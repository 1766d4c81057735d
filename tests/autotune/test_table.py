import csv
import time

import pytest

from autotune import Tuner, tuning
from autotune.tables.csv_text import MAX_BYTES, MAX_LINES
from autotune.tables.table import open_table
from autotune.tables.table_format import parse_table, render_table
from tests.support.cases import run_python
from tests.support.toy import FORMAT_1, ToyRunner, tune

HEADER = "format,op,arch,device,sm_count,fused,width,tokens,backend,tactic,us,build"
ROW = "1,toy,sm_90,Test Card,132,true,64,8,toy,b,50.5,r1"
TABLE = f"{HEADER}\n{ROW}\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuned.csv"


def source(path, **options):
    return Tuner(path).lookup(ToyRunner(**options)).source


def each_line(change):
    return "".join(",".join(change(line.split(","))) + "\n" for line in (HEADER, ROW))


@pytest.mark.parametrize(
    "data",
    [
        TABLE.encode(),
        TABLE.encode("utf-8-sig"),
        TABLE.replace(",", "\t").encode("utf-16"),
        TABLE.replace("\n", "\r\n").encode(),
        TABLE.replace(",", ";").replace(".", ",").encode(),
        TABLE.replace("true", "TRUE").replace("64", "64.0").encode(),
        f"{HEADER.upper().replace('_', ' ')}\n{ROW}".encode(),
        f"Tuned on Friday,,\n\n{HEADER}\n,,,\n{ROW}\n\n".encode(),
        each_line(reversed).encode(),
        each_line(lambda cells: [f' "{cell}"' for cell in cells]).encode(),
        each_line(lambda cells: ["", *cells, ""]).encode(),
        f"{TABLE}{ROW}\n".encode(),
        (2 * TABLE).encode(),
        TABLE.replace("\n", "\r").encode(),
        TABLE.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        f"{HEADER}\n1E+00,toy,sm_90,Test Card,1.32E+02,true,6.40E+01,8e0,toy,b,5E+01,r1".encode(),
        TABLE.replace("64", "64.000000").encode(),
        f'{HEADER},notes\r\n{ROW},"two lines,\r\nwith a ""quote"""\r\n'.encode(),
    ],
)
def test_format_1_is_read_however_a_spreadsheet_saved_it(path, data):
    path.write_bytes(data)
    assert str(Tuner(path).lookup(ToyRunner()).tactic) == "b"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (ROW[:30], "it has 6 cells"),
        (ROW + ",extra", "it has 13 cells"),
        (ROW.replace("50.5", "0"), "us is '0'"),
        (ROW.replace("50.5", "nan"), "us is 'nan'"),
        (ROW.replace(",b,", ",,"), "tactic is blank"),
        (ROW.replace("64", '"7,168"'), "width is '7,168'"),
        (ROW.replace("64", "7.168"), "width is '7.168'"),
        (ROW.replace("64", "4.000"), "width is '4.000'"),
        (ROW.replace("64", "7.17E+03"), r"width is '7.17E\+03'"),
        (ROW.replace(",8,", ",eight,"), "tokens is 'eight'"),
        (ROW.replace("Test", '"Test'), "unexpected end"),
        ("x" + ROW, "format is 'x1'"),
        ("\0\0\0", "it is not UTF-8"),
    ],
)
def test_a_damaged_row_is_a_warned_miss_and_is_never_lost(path, line, cause):
    text = f"{HEADER}\n{line}\n{ROW.replace(',8,', ',16,')}\n"
    path.write_text(text)
    with pytest.warns(UserWarning, match=f"line 2: {cause}"):
        assert (source(path), source(path, tokens=16)) == ("default", "cache")
    with pytest.warns(UserWarning, match="kept in .*damaged"):
        tune(path)
    assert [copy.read_text() for copy in path.parent.glob("*.damaged-*")] == [text]
    assert (source(path), source(path, tokens=16)) == ("cache", "cache")


@pytest.mark.parametrize("width", ["7 168", "7\N{NARROW NO-BREAK SPACE}168", "7'168", "7.168E+03"])
def test_a_size_that_can_be_only_one_number_is_read(path, width):
    path.write_text(TABLE.replace("64", width))
    assert source(path, width=7168) == "cache"


def test_two_stray_quotes_do_not_swallow_the_rows_between_them(path):
    rows = [ROW.replace(",8,", f",{tokens},") for tokens in (8, 16, 32)]
    path.write_text(f'{HEADER},notes\n{rows[0]},"open\n{rows[1]},\n{rows[2]},closed"\n')
    with pytest.warns(UserWarning, match="line 2: unexpected end"):
        assert [source(path, tokens=n) for n in (8, 16, 32)] == ["default", "cache", "cache"]


def test_a_file_that_is_no_table_is_kept(path):
    path.write_bytes(b"\x89PNG\xff\xfe")
    with pytest.warns(UserWarning, match="no header line"):
        assert tune(path).source == "cache"
    assert next(path.parent.glob("*.damaged-*")).read_bytes() == b"\x89PNG\xff\xfe"


def test_of_two_rows_that_disagree_the_first_counts(path):
    path.write_text(f"{TABLE}{ROW.replace(',b,', ',a,')}\n")
    with pytest.warns(UserWarning, match="line 3: an earlier row"):
        assert str(Tuner(path).lookup(ToyRunner()).tactic) == "b"


def test_rows_of_a_later_format_are_kept_and_not_used(path):
    path.write_text(f"{HEADER},novelty\n3{ROW[1:]},yes\n")
    with pytest.warns(UserWarning, match="later than 2"):
        assert source(path) == "default"
    tune(path)
    assert "3,toy,sm_90,Test Card,132,true,yes,64,8,toy,b,50.5," in path.read_text()


def test_notes_are_kept_and_are_no_part_of_the_key(path):
    path.write_text(f"{HEADER},Notes\n{ROW},checked\n")
    assert source(path) == "cache"
    tune(path, ToyRunner(tokens=16))
    assert ",r1,checked\n" in path.read_text()
    tune(path, ToyRunner(build="r2"))
    assert ",r2,checked\n" in path.read_text()


def test_provenance_is_no_part_of_the_key(path):
    path.write_text(f"{HEADER},provenance\n2{ROW[1:]},driver 1\n")
    assert source(path) == "cache"
    tune(path, ToyRunner(tokens=16))
    kept, new = csv.DictReader(path.read_text().splitlines())
    assert (kept["format"], kept["provenance"], new["format"]) == ("2", "driver 1", "1")


def test_a_released_table_is_read_whole_and_written_back_unchanged():
    contents = parse_table(FORMAT_1.read_bytes())
    assert (len(contents.rows), contents.faults) == (34, {})
    assert render_table(contents) == FORMAT_1.read_bytes()


def test_written_text_cannot_act_as_a_formula(tmp_path, path):
    tune(path, ToyRunner(label="=1+1"))
    assert ",'=1+1," in path.read_text()
    assert source(path.rename(tmp_path / "moved.csv"), label="=1+1") == "cache"


def test_a_column_name_cannot_act_as_a_formula(path):
    path.write_text(f"{HEADER},=1+1\n{ROW},x\n")
    for tokens in (16, 32):
        tune(path, ToyRunner(tokens=tokens))
        assert ",sm_count,'=1+1,fused," in path.read_text()


def test_an_unwritable_cache_warns_once_and_serves_from_memory(tmp_path):
    (tmp_path / "file").touch()
    path = tmp_path / "file" / "tuned.csv"
    with pytest.warns(UserWarning, match="cannot write"):
        tune(path)
    tune(path, ToyRunner(tokens=16))
    assert (source(path), source(path, tokens=16)) == ("cache", "cache")


def test_tuning_sees_what_another_process_has_just_saved(path):
    tuner = Tuner(path, timer=lambda *_: pytest.fail("timed"))
    path.write_text(TABLE)
    with tuning():
        assert tuner.choose(ToyRunner()).source == "cache"


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def test_a_large_table_loads_about_as_fast_as_its_cells_can_be_split(path):
    lines = [ROW.replace(",64,", f",{n},").replace("50.5", f"{n}.5") for n in range(100_000)]
    path.write_text("\n".join([HEADER, *lines]))
    bare = cpu_seconds(lambda: list(csv.DictReader([HEADER, *lines])))
    assert cpu_seconds(lambda: Tuner(path)) < 6 * bare
    assert source(path, width=99_999) == "cache"


@pytest.mark.parametrize("measure", ["lines", "bytes"])
def test_a_table_past_the_limit_is_refused_quickly_and_left_alone(path, measure):
    with path.open("w") as file:
        file.write(TABLE + f"{ROW}\n" * MAX_LINES * (measure == "lines"))
        if measure == "bytes":
            file.truncate(MAX_BYTES + 1)
    size = path.stat().st_size
    with pytest.warns(UserWarning, match="over the limit of 250,000 lines or 128 MiB"):
        assert cpu_seconds(lambda: Tuner(path)) < 0.5
        assert source(path) == "default"
        tune(path)
    assert path.stat().st_size == size


def test_a_save_never_grows_a_table_past_the_limit(path, monkeypatch):
    monkeypatch.setattr("autotune.tables.csv_text.MAX_LINES", 2)
    path.write_text(TABLE)
    with pytest.warns(UserWarning, match="cannot write .*over the limit"):
        tune(path, ToyRunner(tokens=16))
    assert path.read_text() == TABLE


WRITERS = """
import os, sys
from tests.support.toy import ToyRunner, tune

children = []
for writer in range(16):
    if pid := os.fork():
        children.append(pid)
        continue
    for key in range(15):
        if (writer, key) == (3, 6):
            os.fsync = lambda _: os._exit(9)  # ends mid-save, holding the lock
        tune(sys.argv[1], ToyRunner(writer=writer, number=key))
    os._exit(0)
print(sorted(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children))
"""


def test_many_writers_lose_no_completed_save(path):
    assert run_python("-c", WRITERS, path, OMP_NUM_THREADS="1").strip() == str([0] * 15 + [9])
    tuner = Tuner(path)
    for writer in range(16):
        sources = [tuner.lookup(ToyRunner(writer=writer, number=key)).source for key in range(15)]
        assert sources.count("cache") == (6 if writer == 3 else 15)


def test_rows_saved_together_hit_at_once_and_reach_the_file_despite_an_error(path):
    def tune_two():
        with open_table(path).saving_once():
            for width in (64, 128):
                tune(path, ToyRunner(width=width))
                assert source(path, width=width) == "cache"
            assert not path.exists()
            raise KeyError

    with pytest.raises(KeyError):
        tune_two()
    assert len(parse_table(path.read_bytes()).rows) == 2
