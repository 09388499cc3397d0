import pytest

from shohin import text
from shohin.errors import InputError

WORDS = ["bée", "°C", "€", "\u00d7", "ÀÉ", "it\u2019s", "Größe", "\u00a0", "plain"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_comes_back_as_it_was_saved(tmp_path, encoding):
    path = tmp_path / "file"
    for word in WORDS:
        for lines in ([word], [f"{word},b\r\n", "1,2\r\n"], [f"1,2,{word}\n"] * 31):
            path.write_bytes("".join(lines).encode(encoding))
            assert text.decode(path.read_bytes()) == "".join(lines)
            assert list(text.read_lines(path)) == lines


@pytest.mark.parametrize(
    ("encoding", "word"), [("cp1252", "é"), ("utf-8", "é"), ("utf-8", "犬😀"), ("utf-16", "犬😀")]
)
def test_a_long_file_is_judged_where_it_stops_being_ascii(tmp_path, encoding, word):
    for shift in range(4):
        lines = ["x" * (70_000 + shift) + "\n", *[word * 50 + "\n"] * 700]
        (tmp_path / "file").write_bytes("".join(lines).encode(encoding))
        assert list(text.read_lines(tmp_path / "file")) == lines


def test_utf_16_needs_no_mark():
    assert text.decode("[Model]\n# é".encode("utf-16-be")) == "[Model]\n# é"


@pytest.mark.parametrize("contents", [b"a,b\nb\0c\n", b"a\n\x81\x8d\n"])
def test_other_bytes_are_refused_with_their_line(tmp_path, contents):
    (tmp_path / "file").write_bytes(contents)
    with pytest.raises(InputError, match="line 2: this is not text"):
        list(text.read_lines(tmp_path / "file"))
