import itertools
import random
import threading
import time
from dataclasses import replace

import pytest
import torch

import autotune
from autotune import Tuner
from tests.support.toy import B_WINS, CARD, ToyRunner, fake_timer, tune

NEVER = fake_timer(lambda name: pytest.fail(f"{name} was timed"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuned.csv"


def test_nothing_is_timed_or_written_outside_tuning(path):
    misses = autotune.stats()["misses"]
    choice = Tuner(path, timer=NEVER).choose(ToyRunner())
    assert (str(choice.tactic), choice.source) == ("a", "default")
    assert autotune.stats()["misses"] == misses + 1
    assert not path.exists()


def test_tuning_is_local_to_its_thread_and_ends_on_an_error():
    seen = []
    with pytest.raises(KeyError), autotune.tuning():
        thread = threading.Thread(target=lambda: seen.append(autotune.is_tuning()))
        thread.start()
        thread.join()
        seen.append(autotune.is_tuning())
        raise KeyError
    assert [*seen, autotune.is_tuning()] == [False, True, False]


def test_a_result_is_stored_and_not_tuned_again(path):
    assert str(tune(path).tactic) == "b"
    assert path.read_text().splitlines() == [
        "format,op,arch,device,sm_count,fused,width,tokens,"
        "backend,tactic,us,default_us,error,tflops,gbps,routing,build",
        "1,toy,sm_90,Test Card,132,true,64,8,toy,b,50,100,0,20.0,,even,r1",
    ]
    assert tune(path, ToyRunner(tokens=5), NEVER).source == "cache"
    assert Tuner(path).choose(ToyRunner(tokens=9)).source == "default"


def test_one_lucky_sample_does_not_beat_the_default(path):
    rival = itertools.chain([90.0], itertools.repeat(200.0))
    timer = fake_timer(lambda name: 100.0 if name == "a" else next(rival))
    assert str(tune(path, timer=timer).tactic) == "a"


def test_a_rival_that_only_screens_well_does_not_win(path):
    rival = itertools.chain([50.0] * 5, itertools.repeat(120.0))
    timer = fake_timer(lambda name: 100.0 if name == "a" else next(rival))
    assert str(tune(path, timer=timer).tactic) == "a"


@pytest.mark.parametrize(
    ("means", "winner"),
    [
        ({"a": 100, "b": 99.7}, "a"),
        ({"a": 150, "b": 100, "c": 99.7}, "b"),
        ({"a": 100, "b": 94}, "b"),
    ],
)
def test_tuning_repeats_under_noise(tmp_path, means, winner):
    noise = random.Random(0)
    timer = fake_timer(lambda name: means[name] * noise.gauss(1, 0.02))
    runner = ToyRunner("".join(means))
    assert {str(tune(tmp_path / f"{i}.csv", runner, timer).tactic) for i in range(20)} == {winner}


def test_a_noisy_rival_does_not_win_with_a_median_above_the_default(path):
    noisy = itertools.cycle([40.0, 104.0, 104.0, 40.0, 200.0])
    timer = fake_timer(lambda name: {"a": 100.0, "c": 95.0}.get(name) or next(noisy))
    assert str(tune(path, ToyRunner("abc"), timer).tactic) == "c"


def test_the_fastest_candidate_is_rejected_if_wrong(path):
    timer = fake_timer({"a": 100.0, "c": 70.0}.__getitem__)
    with pytest.warns(UserWarning, match="b gave a wrong result.*relative error nan"):
        assert str(tune(path, ToyRunner("abc", wrong="b"), timer).tactic) == "c"


def test_no_right_candidate_is_an_error(path):
    with pytest.warns(UserWarning), pytest.raises(autotune.MismatchError, match="every tactic"):
        tune(path, ToyRunner(wrong="ab"))
    assert not path.exists()


def test_one_wrong_row_is_a_mismatch():
    expected = torch.ones(1000, 8)
    actual = expected.clone()
    actual[17] *= 1.05
    with pytest.raises(autotune.MismatchError, match="row 17"):
        autotune.check_close(actual, expected, overall=0.006, per_row=0.02)


def test_a_bucket_that_runs_out_of_memory_is_skipped_and_listed(path):
    class Hungry(ToyRunner):
        def trial(self, tactic):
            if self.tokens > 8:
                raise torch.OutOfMemoryError
            return super().trial(tactic)

    tuner = Tuner(path, timer=B_WINS)
    with autotune.tuning():
        with pytest.warns(UserWarning, match="out of memory.*tokens=16"):
            sources = [tuner.choose(Hungry(tokens=tokens)).source for tokens in (8, 16, 4)]
        assert tuner.choose(Hungry(tokens=16)).source == "default"
    assert sources == ["cache", "default", "cache"]


def test_a_stale_row_is_served_counted_and_retuned(path):
    tune(path)
    stale_hits = autotune.stats()["stale_hits"]
    choice = Tuner(path).choose(ToyRunner(build="r2"))
    assert (str(choice.tactic), choice.stale) == ("b", True)
    assert autotune.stats()["stale_hits"] == stale_hits + 1
    choice = tune(path, ToyRunner(build="r2"), fake_timer({"a": 1.0, "b": 2.0}.get))
    assert (str(choice.tactic), choice.stale) == ("a", False)


def test_fresh_beats_stale_and_then_the_order_of_sources_decides(tmp_path, path):
    old, new = tmp_path / "old.csv", tmp_path / "new.csv"
    tune(old, ToyRunner("a", build="r0"))
    tune(new, ToyRunner("c"))
    tune(path)
    assert Tuner(path, [old, new]).lookup(ToyRunner("abc")).path == str(new)
    assert Tuner(path, [old]).lookup(ToyRunner("abc")).source == "cache"
    before = old.read_bytes()
    tune(path, ToyRunner("abc", build="r2"), tables=[old])
    assert old.read_bytes() == before


def test_shipped_tables_come_last_before_the_default(tmp_path, path):
    shipped = tmp_path / "shipped.csv"
    tune(shipped, ToyRunner("c"))
    tuner, runner = Tuner(path, shipped=[shipped], timer=NEVER), ToyRunner("abc")
    with autotune.tuning():
        assert (tuner.choose(runner).source, str(tuner.choose(runner).tactic)) == ("shipped", "c")
    tune(path, ToyRunner(build="r0"))
    assert tuner.lookup(runner).source == "shipped"
    tune(path)
    assert tuner.lookup(runner).source == "cache"


@pytest.mark.parametrize(
    ("runner", "reason"), [(ToyRunner("ac"), "no such tactic"), (ToyRunner(banned="b"), "banned")]
)
def test_a_row_with_an_unusable_tactic_is_explained_and_kept(path, runner, reason):
    tune(path)
    before = path.read_bytes()
    choice = Tuner(path).choose(runner)
    assert choice.source == "default"
    assert reason in choice.notes[0]
    assert path.read_bytes() == before


@pytest.mark.parametrize("change", [{"name": "Other Card"}, {"sm_count": 114}])
def test_rows_of_another_gpu_are_explained_and_kept(path, change):
    tune(path)
    runner = ToyRunner(device=replace(CARD, **change))
    assert Tuner(path).lookup(runner).source == "default"
    assert "Test Card (sm_90, 132 SMs)" in Tuner(path).other_devices(runner)[0]
    tune(path, runner)
    assert Tuner(path).lookup(ToyRunner()).source == "cache"


def test_old_rows_take_the_default_of_a_new_field(path):
    class Later(ToyRunner):
        identity_defaults = {"bias": False}  # noqa: RUF012

    tune(path)
    assert Tuner(path).lookup(Later(bias=True)).source == "default"
    tune(path, Later(bias=True))
    assert [tune(path, Later(bias=bias), NEVER).source for bias in (False, True)] == ["cache"] * 2


@pytest.mark.parametrize("field", [{"us": 1}, {"Width": 1}, {"scale": 0.5}, {"shape": "1,024"}])
def test_identity_fields_that_a_table_cannot_hold_are_refused(field):
    with pytest.raises(ValueError, match=f"'{next(iter(field))}'"):
        _ = ToyRunner(**field).key


def test_the_host_timer_finds_the_faster_tactic(path):
    class Sleepy(ToyRunner):
        def trial(self, tactic):
            seconds = 0.005 if tactic.name == "a" else 0
            return replace(super().trial(tactic), run=lambda: time.sleep(seconds))

    runner = Sleepy(device=autotune.Device.of(torch.device("cpu")))
    assert str(tune(path, runner, timer=None).tactic) == "b"
