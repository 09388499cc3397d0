import numpy as np

from shohin.data.examples import BatchBuffers
from shohin.data.labels import find_class_names
from shohin.data.loading import Loader, Output, Preparation
from shohin.specs import TensorSpec


def loader(*sample, dtype="float32", names=("input",), ignore=-100, **preparation):
    specs = [TensorSpec(name, ("batch", *sample), np.dtype(dtype)) for name in names]
    return Loader(specs, {}, Preparation(**preparation), ignore=ignore)


def loaded(source, data, loss="cross_entropy", extents=(3,), axis=0):
    """The examples, and their class names, for a model with this one output."""
    outputs = [Output(loss, extents, extents and extents[axis], axis)] if loss else []
    records, _ = source.open(data, outputs)
    names = find_class_names(records) if loss else None
    outputs = [Output(loss, extents, extents and extents[axis], axis, names)] if loss else []
    return source.examples(records, outputs), names


def whole(examples, **options):
    (batch,) = examples.batches(len(examples), BatchBuffers(), **options)
    return batch


def write_tokenizer(path, sentences):
    """Word pieces in BERT's manner. Words that end in "s" become two tokens."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    words = sorted({word.removesuffix("s") for line in sentences for word in line.lower().split()})
    pieces = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "##s", *words]
    tokenizer = Tokenizer(models.WordPiece(dict(zip(pieces, range(99), strict=False))))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(path))
    return tokenizer


def tone(hertz, seconds=1.0, rate=16000):
    times = np.arange(round(seconds * rate)) / rate
    return 0.5 * np.sin(2 * np.pi * hertz * times) * np.sin(np.pi * times / seconds)
