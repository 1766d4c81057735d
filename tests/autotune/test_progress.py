import io
import sys

from autotune.support.progress import Progress, showing_progress, track


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_pipe_gets_plain_lines_and_results_stay_apart(capsys):
    with showing_progress(), Progress("compiling", 3) as progress:
        progress.advance("sort")
        progress.report("a result", "its note", steps=2)
    assert capsys.readouterr() == ("[3/3] a result\n    its note\n", "compiling [1/3] sort\n")


def test_a_terminal_gets_one_bar_in_place_of_lines(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with showing_progress():
        assert list(track("abcd", "loading")) == [*"abcd"]
    assert "\rloading: 100%|" in terminal.getvalue() and "\n" not in terminal.getvalue()


def test_outside_a_command_nothing_is_shown(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    assert (list(track("ab", "loading")), terminal.getvalue()) == (["a", "b"], "")
