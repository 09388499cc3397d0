"""Files of chats and text, as people save them."""

import json

import pytest

import shohin
from shohin.language import corpus
from shohin.language.opening import open_container
from shohin.language.tokenizer import Tokenizer
from tests.language.building import CORPUS, build

ASKED = {"role": "user", "content": "the café?"}
ANSWER = {"role": "assistant", "content": "sat"}
RECORDS = [
    {"messages": [ASKED, ANSWER, ASKED]},
    {"prompt": "the cat ", "completion": "sat", "messages": None},
    {"prompt": [ASKED, {**ANSWER, "content": "no"}, ASKED], "completion": [ANSWER]},
    {"text": "a cat", "source": 3},
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def learnt(model, data, longest=200, window=16):
    """For each sample, the text that the loss is on."""
    file = open_container(model)
    samples = corpus.Reader(file, longest, window).samples(data)
    decode = Tokenizer(file).decode
    return [decode(s.tokens[place] for span in s.learnt for place in span) for s in samples]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.txt", LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.JSONL", LINES.strip().encode("utf-16")),
        ("a.json", LINES.encode("cp1252")),
        ("a.json", json.dumps(RECORDS).encode()),
        ("a.json", json.dumps(RECORDS, indent=2).encode()),
    ],
)
def test_each_form_of_record(tiny, tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    expected = ["sat<|im_end|>"] * 3 + [" cat<|im_end|>"]
    assert learnt(tiny, tmp_path / name) == learnt(tiny, tmp_path) == expected
    assert learnt(tiny, RECORDS) == expected


@pytest.mark.parametrize("family", ["smollm", "llama-bpe", "sentencepiece"])
def test_each_token_of_a_text_file_is_predicted_once(tmp_path, monkeypatch, family):
    monkeypatch.setattr(corpus, "_PIECE_CHARACTERS", 50)
    file = open_container(build(tmp_path / "model.gguf", layers=1, tokenizer=family))
    text = f"{CORPUS}\n\n  indented\n" * 9
    (tmp_path / "book.txt").write_bytes(text.replace("\n", "\r\n").encode())
    samples = list(corpus.Reader(file, 200, 16).samples(tmp_path / "book.txt"))
    tokenizer = Tokenizer(file)
    predicted = [token for sample in samples for token in sample.tokens[1:]]
    assert predicted == [*tokenizer.started(tokenizer.encode(text))[1:], 2]
    assert {len(sample.tokens) for sample in samples[:-1]} == {17}


def test_a_long_text_becomes_several_samples_aloud(tiny, caplog):
    assert "".join(learnt(tiny, [f"a {CORPUS}"], longest=8)) == f" {CORPUS}<|im_end|>"
    assert "1 text(s) of more than 8 tokens" in caplog.text


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('{"text": "a"', "not JSON"),
        ('{"instruction": "a"}', "found the keys .'instruction'"),
        ('{"prompt": "a"}', "found the keys"),
        ('{"prompt": "a", "completion": 3}', "must be text"),
        ('{"text": ""}', "not empty"),
        ("[1]", "expected an object"),
        ('{"messages": [{"from": "human"}]}', 'message 1 needs a "role"'),
        (json.dumps({"messages": [ASKED]}), "answers nothing"),
        (json.dumps({"prompt": "z" * 300, "completion": "z"}), "302 tokens.*may have 200"),
    ],
)
def test_a_bad_line_is_named(tiny, tmp_path, line, complaint):
    (tmp_path / "a.jsonl").write_text(f"{LINES}\n{line}\n")
    with pytest.raises(shohin.InputError, match=f"a.jsonl, line 6: .*{complaint}"):
        learnt(tiny, tmp_path / "a.jsonl")
