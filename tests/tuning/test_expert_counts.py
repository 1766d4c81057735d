import pytest
import torch

from moe_gemm.tuning.count_recorder import record_expert_counts
from moe_gemm.tuning.expert_counts import Batch, ExpertCounts, read_batches

HEADER = "format,num_experts,top_k,tokens,expert_0,expert_1,expert_2,expert_3"
LINE = "1,4,2,3,2,0,1,1"
IDS = torch.tensor([[0, 2], [3, -1], [0, 1 << 32]])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_RECORD_DIR", str(tmp_path / "recorded"))
    return tmp_path / "recorded"


def counts_of(ids, experts):
    return ids[ids >= 0].bincount(minlength=experts).tolist()


def test_counts_are_recorded_in_format_1(folder):
    record_expert_counts(IDS, 4)
    for ids in (IDS[:0], torch.full((3, 2), -1)):
        record_expert_counts(ids, 4)
    assert [path.read_text() for path in folder.iterdir()] == [f"{HEADER}\n{LINE}\n"]
    assert ExpertCounts([folder]).typical(4, 2, 4) == Batch(3, 2, (2, 0, 1, 1))
    assert ExpertCounts([folder]).typical(4, 2, 5) is None


def test_nothing_is_recorded_in_a_capture_or_with_no_folder(folder, monkeypatch, caplog):
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        record_expert_counts(IDS, 4)
    assert "not recorded inside a CUDA graph" in caplog.text
    monkeypatch.delenv("MOE_GEMM_RECORD_DIR")
    record_expert_counts(IDS, 4)
    assert not folder.exists()


def test_a_long_run_keeps_few_batches_and_its_dummies_are_not_typical(folder):
    real = torch.tensor([[0, 1], [2, 3], [0, 2]])
    for call in range(2000):
        record_expert_counts(real * (call >= 16), 4)
    assert len(read_batches(next(folder.iterdir()))) == 39
    assert ExpertCounts([folder]).typical(4, 2, 3).counts == (2, 1, 2, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((IDS[0], 4), "shape"), ((IDS.float(), 4), "dtype"), ((IDS, 0), "num_experts")],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        record_expert_counts(*arguments)


def test_replayed_ids_have_the_counts_at_any_size():
    batch = Batch(100, 4, (100, 3, 0, 50, 97, 1, 60, 80))
    ids = batch.ids(100, seed=1)
    assert counts_of(ids, 8) == list(batch.counts)
    assert all(len(set(row) - {-1}) == len(row) - row.count(-1) for row in ids.tolist())
    scaled = torch.tensor(counts_of(batch.ids(128, seed=1), 8))
    assert (scaled - 1.28 * torch.tensor(batch.counts)).abs().max() <= 1
    assert counts_of(batch.ids(100, seed=1, local=4), 4) == [97, 1, 60, 80]
    assert counts_of(batch.ids(100, seed=1, local=3), 3) == [50, 97, 1]


def test_counts_are_read_as_a_spreadsheet_saved_them(tmp_path):
    lines = [";".join(line.split(",")[::-1]) for line in (HEADER.title().replace("_", " "), LINE)]
    (tmp_path / "counts.csv").write_text("\r\n\r\n".join(["Title", *lines]), encoding="utf-8-sig")
    assert ExpertCounts([tmp_path]).typical(4, 2, 3) == Batch(3, 2, (2, 0, 1, 1))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2,4,2,3,2,0,1,1", "format is 2, and this version reads up to 1"),
        ("1,4,2,3,2,,1,1", "expert_1 is blank"),
        ("1,3,2,3,2,0,1,1", "expert_3 has a count"),
        ("1,99999999999,2,3,2,0,1,1", "expert_4 is blank or absent"),
        ("1,4,2,3,1.024,0,1,1", "expert_0 is '1.024'"),
        ("1,4,2,3,5,0,1,1", "add up to 7"),
    ],
)
def test_a_bad_line_is_refused_with_its_cause(tmp_path, line, cause):
    (tmp_path / "counts.csv").write_text(f"{HEADER}\n{line}\n")
    with pytest.raises(ValueError, match=f"counts.csv has damaged lines:\n  line 2: .*{cause}"):
        ExpertCounts([tmp_path])
