"""`moe-gemm accuracy` reads only the start of a long text, and gets the same tokens from it."""

import pytest

from moe_gemm.cli.text_file import TextFile

LINES = [f"wörd{number} 😀 and" for number in range(150_000)]


@pytest.mark.parametrize("wanted", [10, 30_000])
@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_long_text_is_read_only_as_far_as_it_is_scored(tmp_path, encoding, end, wanted):
    (path := tmp_path / "text").write_bytes(end.join(LINES).encode(encoding) + b"\xff")
    tokens = TextFile(path, wanted).tokens(lambda text: text.split(" "))
    assert tokens[:wanted] == "\n".join(LINES).split(" ")[:wanted]
    assert len(tokens) < 3 * wanted + 10_000


def test_a_file_with_hardly_any_tokens_is_not_read_to_its_end(tmp_path):
    (path := tmp_path / "text").write_bytes(b"x" * 1_000_000)
    (token,) = TextFile(path, 10).tokens(str.split)
    assert len(token) < 200_000
