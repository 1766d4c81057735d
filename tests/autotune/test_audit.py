"""`audit`, on tables with planted faults."""

import pytest

from tests.support.scripted import Scripted, Whole, command, read_csv, row, shape, write_csv
from tests.support.toy import CARD

pytestmark = pytest.mark.usefixtures("forked_workers")

SOUND = row(tokens=16)


@pytest.fixture
def table(tmp_path):
    return tmp_path / "table.csv"


@pytest.fixture
def audit(tmp_path, table, capsys):
    def run(rows, *flags, against=None):
        if against:
            flags += ("--against", write_csv(tmp_path / "shapes.csv", against))
        status = command("audit", write_csv(table, rows) if rows else table, *flags)
        return status, "".join(capsys.readouterr()).replace(str(table), "T")

    return run


def test_a_sound_table_passes(audit):
    status, text = audit([SOUND, row()], "--strict", "--timing", against=[shape(), SOUND])
    assert status == 0
    assert "Hit rate: 2 of 2 recorded shapes (100%)" in text
    assert "line 2: default 100.0 us, current 50.0 us, retuned 50.0 us" in text
    assert text.endswith("T: 2 rows for cpu; 0 errors, 0 warnings\n")


@pytest.mark.parametrize(
    ("planted", "finding"),
    [
        (SOUND, "duplicate: line 2 has the same key, and the same tactic"),
        ({**SOUND, "tactic": "a100"}, "duplicate: line 2 has the same key, and another tactic"),
        (row(us=0), "damaged: us is '0'"),
        (row(us=""), "damaged: us is blank"),
        (row(default_us=0), "damaged: default_us is '0'"),
        (row(tactic="gone"), "bad tactic: own gone cannot run: this build has no such tactic"),
        (row(tactic="unfit"), "bad tactic: own unfit cannot run: it needs a bias"),
        (row(us=120), "slower: it says 120 us, and 100 for the default"),
    ],
)
def test_a_faulty_row_is_found_and_dropped(audit, table, planted, finding):
    status, text = audit([SOUND, planted])
    assert (status, f"T, line 3: error: {finding}" in text) == (1, True)
    assert text.endswith("1 error, 0 warnings\n")
    before = table.read_bytes()
    assert audit(None, "--fix")[0] == 0
    assert [(record["tokens"], record["tactic"]) for record in read_csv(table)] == [("16", "b50")]
    assert [copy.read_bytes() for copy in table.parent.glob("*.before-fix-*")] == [before]


@pytest.mark.parametrize(
    ("planted", "cause"),
    [
        (row(op="Scripted"), "op is 'Scripted'"),
        (row(tokens=100), "tokens is '100', and the key of such a call has '128'"),
        (row(n="02688"), "n is '02688', and the key of such a call has '2688'"),
        (row(owner="me"), "owner is 'me', and the key of such a call leaves it blank"),
    ],
)
def test_a_key_that_no_call_has_is_found_and_left_to_be_corrected(audit, table, planted, cause):
    status, text = audit([SOUND, planted], "--fix")
    assert (status, f"line 3: error: bad key: no call can hit it: {cause}" in text) == (1, True)
    assert len(read_csv(table)) == 2


@pytest.mark.parametrize(
    ("planted", "finding"),
    [
        (row(build="r0"), "stale: tuned on build r0, and this is r1"),
        (row(Scripted(device=CARD)), "other device: it is for Test Card"),
        (row(format=3), "later format"),
    ],
)
def test_warnings_fail_only_a_strict_audit(audit, monkeypatch, planted, finding):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    status, text = audit([SOUND, planted])
    assert (status, f"T, line 3: warning: {finding}" in text) == (0, True)
    assert audit(None, "--strict")[0] == 1


@pytest.mark.parametrize(
    ("planted", "explanation"),
    [
        (row(n=2624), "nearest row is line 4: n is 2624 there and 2688 in the call"),
        (row(Scripted(device=CARD)), "line 4: arch is sm_90 there and cpu in the call; device is"),
        (row(tactic="gone"), "This line has the key, but its tactic cannot run"),
        (row(us=0), "This line has the key, but cannot be used"),
    ],
)
def test_a_miss_is_explained_by_the_nearest_row(audit, planted, explanation):
    status, text = audit([SOUND, row(n=2688, tokens=4), planted], against=[shape(), SOUND])
    assert (status, explanation in text) == (1, True)
    assert "Hit rate: 1 of 2 recorded shapes (50%)" in text
    assert "T, line 3: warning: unused" in text


def test_a_shape_hits_only_with_its_parts_and_a_losing_part_is_not_unused(audit):
    whole = Whole("a100 b50", None)
    rows = [row(whole, tactic="b2"), row(n=1), row(n=2)]
    assert audit(rows, "--strict", against=[shape(whole)])[0] == 0
    status, text = audit(rows[:2], against=[shape(whole)])
    assert (status, "n is 1 there and 2 in the call" in text) == (1, True)


def test_timing_finds_what_the_cells_hide_and_the_fix_retunes_it(audit, table):
    rows = [
        row(script="a100 b50 c200", tactic="c200", notes="mine"),
        row(script="a100 b50 c70", tactic="c70"),
        row(script="a100 b50 wrong", tactic="wrong"),
        row(script="a100 b50 crash", tactic="crash"),
        row(build="r0"),
        row(n=1, us=0),
    ]
    status, text = audit(rows, "--timing", "--fix")
    for finding in (
        "line 2: error: slower: own c200 loses to the default: default 100.0 us, current 200.0 us",
        "line 3: warning: beatable: own c70 loses to own b50",
        "line 4: error: wrong: own wrong does not match the reference: half the columns",
        "line 5: error: wrong: own crash crashed",
    ):
        assert finding in text
    assert status == 0
    fixed = read_csv(table)
    assert [(record["tactic"], record["build"]) for record in fixed] == [("b50", "r1")] * 6
    assert [record["script"] for record in fixed if record["notes"]] == ["a100 b50 c200"]


def test_a_row_tuned_on_other_routing_is_not_dropped_for_losing_here(audit, table):
    planted = row(script="a100 c200", tactic="c200", routing="recorded")
    status, text = audit([planted], "--timing", "--fix")
    assert (status, "warning: other routing" in text) == (0, True)
    assert read_csv(table)[0]["tactic"] == "c200"


def test_what_cannot_be_audited_is_an_error(audit, cache_dir):
    assert audit(None)[0] == 2
    status, text = audit([shape()])
    assert (status, "T, line 1: not a table" in text) == (2, True)
    status, text = audit([row()], "--against", cache_dir)
    assert (status, "found no recorded shape" in text) == (2, True)
    status, text = audit([row(Scripted(device=CARD))], "--timing")
    assert (status, "--timing was given, but no usable row" in text) == (2, True)
