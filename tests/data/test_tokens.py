import csv
import io
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shohin.data.loading import Output
from shohin.data.tokens import read_tokenizer
from shohin.errors import InputError, UnsupportedError
from tests.data.support import loaded, loader, whole, write_tokenizer

TEXTS = ["Turn on the lights", '"Play" it, now; or not', "turn it off", "play songs"]
LABELS = ["light", "music", "light", "music"]
INPUTS = ("token_type_ids", "input_ids", "attention_mask")
WORDS = [["Ann", "likes", "cats"], ["Bob", "left"], ["cats", "like", "Ann", "too"]]
TAGS = [["PER", "O", "PET"], ["PER", "O"], ["PET", "O", "PER", "O"]]


@pytest.fixture
def library(tmp_path):
    return write_tokenizer(tmp_path / "tokenizer.json", [*TEXTS, *map(" ".join, WORDS)])


def text_loader(folder, length="tokens", names=INPUTS):
    return loader(length, dtype="int64", names=names, tokenizer=read_tokenizer(folder))


def table(rows, **dialect):
    csv.writer(written := io.StringIO(), **dialect).writerows(rows)
    return written.getvalue()


ROWS = list(zip(TEXTS, LABELS, strict=True))
FORMS = {
    "a.csv": table([("text", "label"), *ROWS]),
    "other headings.csv": table([("Request", "Intent"), *ROWS]),
    "label first.csv": table([("intent", "sentence"), *(row[::-1] for row in ROWS)]),
    "no header.csv": table(ROWS),
    "numbered.csv": table([("id", "text", "intent"), *((n, *row) for n, row in enumerate(ROWS))]),
    "semicolons.csv": table([("text", "label"), *ROWS], delimiter=";"),
    "quoted.tsv": table([("text", "label"), *ROWS], delimiter="\t"),
    "bare.tsv": "".join(f"{label}\t{text}\n" for text, label in ROWS),
    "a.jsonl": "".join(json.dumps({"label": label, "text": text}) + "\n" for text, label in ROWS),
    "a.json": json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=1),
    "lists": (TEXTS, LABELS),
    "items": ROWS,
}


@pytest.mark.parametrize("form", FORMS)
def test_sentences_in_every_form_give_the_tokenizers_ids(tmp_path, library, form):
    data = FORMS[form]
    if isinstance(data, str):
        (data := tmp_path / form).write_text(FORMS[form], newline="")
    examples, names = loaded(text_loader(tmp_path), data, extents=(2,))
    (types, ids, mask), labels = (batch := whole(examples)).inputs, batch.labels
    library.enable_padding(pad_id=1, length=16)
    expected = library.encode_batch(TEXTS)
    assert ids.tolist() == [each.ids for each in expected]
    assert mask.tolist() == [each.attention_mask for each in expected]
    assert (names, labels.tolist(), types.any()) == (("light", "music"), [0, 1, 0, 1], False)


def test_class_folders_of_text_files_and_pairs(tmp_path, library):
    for number, (text, label) in enumerate(ROWS):
        (tmp_path / "texts" / label).mkdir(parents=True, exist_ok=True)
        (tmp_path / "texts" / label / f"{number}.txt").write_text(text)
    batch = whole(loaded(text_loader(tmp_path), tmp_path / "texts", extents=(2,))[0])
    assert batch.inputs[1][1, :5].tolist() == library.encode(TEXTS[2]).ids
    (path := tmp_path / "a.csv").write_text("premise,hypothesis,label\nturn on,play it,0\n")
    types, ids, _ = whole(loaded(text_loader(tmp_path), path)[0]).inputs
    pair = library.encode("turn on", "play it")
    assert (ids[0, :7].tolist(), types[0, :7].tolist()) == (pair.ids, pair.type_ids)


TAGGED = {
    "a.csv": table(
        [("text", "tags"), *zip(map(" ".join, WORDS), map(" ".join, TAGS), strict=True)]
    ),
    "pandas.csv": table([("tokens", "labels"), *zip(WORDS, TAGS, strict=True)]),
    "a.txt": "-DOCSTART- O\n\n"
    + "\n".join(
        "".join(f"{w} {t}\n" for w, t in zip(*each, strict=True))
        for each in zip(WORDS, TAGS, strict=True)
    ),
    "a.jsonl": "".join(
        json.dumps({"tokens": w, "ner_tags": t}) + "\n" for w, t in zip(WORDS, TAGS, strict=True)
    ),
    "lists": (WORDS, TAGS),
}
EXPECTED = np.full((3, 8), -100)
EXPECTED[0, [1, 2, 4]], EXPECTED[1, [1, 2]], EXPECTED[2, [1, 3, 4, 5]] = (
    [1, 0, 2],
    [1, 0],
    [2, 0, 1, 0],
)


@pytest.mark.parametrize("form", TAGGED)
def test_a_words_label_goes_to_its_first_token(tmp_path, library, form):
    data = TAGGED[form]
    if isinstance(data, str):
        (data := tmp_path / form).write_text(TAGGED[form], newline="")
    examples, names = loaded(text_loader(tmp_path), data, extents=(None, 3), axis=1)
    assert names == ("O", "PER", "PET")
    assert_array_equal(whole(examples).labels, EXPECTED)


def test_one_long_text_that_slows_all_is_told(tmp_path, library, caplog):
    loaded(text_loader(tmp_path), ([*TEXTS * 9, "on " * 98], [*LABELS * 9, "light"]))
    assert "9 tokens on average, but each is padded to the longest's 100" in caplog.text


def test_a_library_that_cannot_place_words_is_refused(tmp_path, library, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(UnsupportedError, match=r"tokenizers 1\.0\.1.*shohin\[text\]"):
        text_loader(tmp_path).batch("play songs", 1, [Output("cross_entropy", (2,), 2)], "")


def test_a_step_takes_text(tmp_path, library):
    source = text_loader(tmp_path)
    tagger = [Output("cross_entropy", (None, 3), 3, 1, ("O", "PER", "PET"))]
    assert_array_equal(source.batch(WORDS, TAGS, tagger, "cross_entropy")[1], EXPECTED)
    inputs, labels = source.batch("play songs", 1, [Output("cross_entropy", (2,), 2)], "")
    assert (inputs[1][0, :5].tolist(), labels.tolist()) == (library.encode("play songs").ids, [1])


def test_a_fixed_length_cuts_aloud_and_padding_that_is_seen_is_recorded(tmp_path, library, caplog):
    examples, _ = loaded(text_loader(tmp_path, 6), (TEXTS, LABELS))
    assert whole(examples).inputs[1][0].tolist() == [*library.encode(TEXTS[0]).ids[:5], 3]
    assert "cut 2 text(s) of the data to 6 tokens" in caplog.text
    source = text_loader(tmp_path, names=("x",))
    source.note_training(loaded(source, (TEXTS, LABELS))[0])
    assert source.preparation.tokens == 16


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        (
            "a.csv",
            "text,label\nturn on,a\nplay it, now,b\nturn off,a\nturn it,a\n",
            "line 3.*put quotes",
        ),
        ("a.csv", 'text,label\n"turn on,a\nplay it,b\n', "quote doubled"),
        ("a.csv", "text,label\nturn on,a\n,b\nturn off,a\n", "line 3, column 'text': the text is"),
        (
            "a.csv",
            "text,tags\na b,O O\na b c,O O O\na b,O\n",
            "line 4: it has 2 words but 1 labels",
        ),
        ("a.jsonl", '{"text": "a", "label": 0}\n{"text": "b"}\n', "line 2 has no 'label'"),
        ("a.json", '[{"text": "a", "label": 0},\n\n{"text": "b"}]', "line 3 has no 'label'"),
        ("a.jsonl", '{"text": "a", "label": 0},\n', "line 1 is not JSON"),
        ("tokenizer.json", '{"do_lower_case": true}', "is not a tokenizer.json"),
    ],
)
def test_slips_are_named(tmp_path, library, name, contents, message):
    (tmp_path / name).write_text(contents)
    with pytest.raises(InputError, match=message):
        loaded(text_loader(tmp_path), tmp_path / name)
