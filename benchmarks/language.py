"""Language models beside llama.cpp and PEFT.

`python -m benchmarks.language [TABLE...]` prints the tables of docs/language.md; by default, all.
It needs `llama-cpp-python`, built for this processor, `transformers` and `peft`, and the files
build/models/SmolLM2-135M-Instruct-TYPE.gguf from llama.cpp's converter and quantiser.
"""

import itertools
import statistics
import sys
import time

import numpy as np

from benchmarks import models, turns
from benchmarks.speed import header, milliseconds, row

TYPES = ("Q4_0", "Q8_0", "Q4_K_M")
WORKS = {"Reading 512 tokens": (512, 1), "8 tokens, then writing 64": (8, 64)}
TRAINED_TOKENS = 256


def model_path(kind):
    return models.FOLDER / f"SmolLM2-135M-Instruct-{kind}.gguf"


def _prompts(length):
    """Each starts differently, so that nothing can be reused from the call before."""
    rest = np.random.default_rng(0).integers(100, 30000, length - 1).tolist()
    return ([first, *rest] for first in itertools.cycle(range(100, 200)))


def _llama(path, threads, **options):
    from llama_cpp import Llama

    options |= {"n_threads": threads, "n_threads_batch": threads, "verbose": False}
    return Llama(str(path), n_ctx=1024, flash_attn=True, **options)


def shohin_writer(path, threads, length, count):
    import shohin

    model, prompts = shohin.LanguageModel(path, threads, context=1024), _prompts(length)
    return lambda: len(list(model.generate(next(prompts), count, temperature=0, ignore_end=True)))


def llama_writer(path, threads, length, count):
    import llama_cpp

    model, prompts = _llama(path, threads), _prompts(length)

    def call():
        model.reset()
        ids = next(prompts)
        for _ in range(count):
            model.eval(ids)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            ids = [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]
        return model.n_tokens - length + 1

    return call


def _bandwidth(size, threads):
    """Bytes a second at which so many threads read an array of this size."""
    from concurrent.futures import ThreadPoolExecutor

    parts, best = np.array_split(np.ones(size // 4, np.int32), threads), 0
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(20):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            best = max(best, size / (time.perf_counter() - start))
    return best


def generating():
    turns.ROUNDS = 3
    header("File", "Work", "Threads", "Shohin", "llama.cpp", "Speed-up", "GB/s, of the memory's")
    ratios = []
    for kind, (work, (length, count)), threads in itertools.product(TYPES, WORKS.items(), (1, 2)):
        path = model_path(kind)
        arguments, size = (path, threads, length, count), path.stat().st_size
        contenders = {"ours": (shohin_writer, arguments), "theirs": (llama_writer, arguments)}
        ours, theirs = turns.race(contenders)[0].values()
        ratios.append(theirs / ours)
        speeds = ""
        if count > 1:
            speeds = f"{size * count / ours / 1e9:.0f} of {_bandwidth(size, threads) / 1e9:.0f}"
        row(kind, work, threads, *map(milliseconds, (ours, theirs)), f"{ratios[-1]:.2f}", speeds)
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}")


def _transformers(path, dtype):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=dtype)


def accuracy():
    """The mean Kullback-Leibler divergence from float32 arithmetic on the file's weights."""
    import torch

    import shohin

    header("File", "Shohin", "llama.cpp")
    text = " ".join((models.FOLDER.parents[1] / "LICENSE").read_text().split())
    for path in map(model_path, TYPES):
        ours, theirs = shohin.LanguageModel(path), _llama(path, 2, logits_all=True)
        ids = ours.tokenize(text)[:256]
        theirs.eval(ids)
        with torch.no_grad():
            exact = _transformers(path, torch.float32)(torch.tensor([ids])).logits[0]
        exact, cells = exact.double().log_softmax(1), []
        for logits in (ours.logits(ids), theirs.scores[: len(ids)]):
            found = torch.tensor(logits).double().log_softmax(1)
            cells.append(f"{(exact.exp() * (exact - found)).sum(1).mean():.5f}")
        row(path.stem.rpartition("-")[2], *cells)


TABLES = {"generating": generating, "accuracy": accuracy}

if __name__ == "__main__":
    for table in sys.argv[1:] or TABLES:
        if table not in TABLES:
            sys.exit(f"no table {table!r}: expected one of {', '.join(TABLES)}")
        TABLES[table]()
