"""Language models beside llama.cpp and PEFT.

These need `llama-cpp-python`, built for this processor, `transformers` and `peft`; and the files
build/models/SmolLM2-135M-Instruct-TYPE.gguf, from llama.cpp's converter and quantiser.
"""

import itertools
import json
import os
import statistics
import sys
import tempfile
import time

import numpy as np

from benchmarks import models, turns
from benchmarks.memory import sampled
from benchmarks.tables import header, milliseconds, row

TYPES = ("Q4_0", "Q8_0", "Q4_K_M")
WORKS = {"Reading 512 tokens": (512, 1), "8 tokens, then writing 64": (8, 64)}
TRAINED_TOKENS = 256
BUDGETS = [
    ("generate", "Q4_0", None),
    ("generate", "F16", "128MiB"),
    ("fit", "Q4_0", None),
    ("fit", "Q4_0", "128MiB"),
    ("fit", "F16", "160MiB"),
]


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
    columns = "llama.cpp / Shohin", "GB/s, of the memory's"
    header("File", "Work", "Threads", "Shohin", "llama.cpp", *columns)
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


def _text():
    return " ".join((models.FOLDER.parents[1] / "LICENSE").read_text().split())


def _transformers(path, dtype):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=dtype)


def language_accuracy():
    """The mean Kullback-Leibler divergence from float32 arithmetic on the file's weights."""
    import torch

    import shohin

    header("File", "Shohin", "llama.cpp")
    for path in map(model_path, TYPES):
        ours, theirs = shohin.LanguageModel(path), _llama(path, 2, logits_all=True)
        ids = ours.tokenize(_text())[:256]
        theirs.eval(ids)
        with torch.no_grad():
            exact = _transformers(path, torch.float32)(torch.tensor([ids])).logits[0]
        exact, cells = exact.double().log_softmax(1), []
        for logits in (ours.logits(ids), theirs.scores[: len(ids)]):
            found = torch.tensor(logits).double().log_softmax(1)
            cells.append(f"{(exact.exp() * (exact - found)).sum(1).mean():.5f}")
        row(path.stem.rpartition("-")[2], *cells)


def _trained_ids():
    return np.random.default_rng(0).integers(100, 30000, (1, TRAINED_TOKENS))


def shohin_tuner(path, precision):
    import shohin

    trainer, ids = shohin.Trainer(path, threads=2, precision=precision), _trained_ids()
    return lambda: trainer.step(ids)


def peft_tuner(path, precision):
    import peft
    import torch

    torch.set_num_threads(2)
    settings = peft.LoraConfig(r=8, lora_alpha=8, target_modules="all-linear")
    base = _transformers(path, getattr(torch, precision))
    model = peft.get_peft_model(base, settings, autocast_adapter_dtype=False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    ids = torch.tensor(_trained_ids())

    def call():
        optimizer.zero_grad()
        (loss := model(ids, labels=ids, use_cache=False).loss).backward()
        optimizer.step()
        return loss.item()

    return call


def language_tuning():
    """One sequence, rank 8 on every projection, AdamW, two threads."""
    turns.ROUNDS = 3
    header("Precision", "Shohin", "PEFT", "PEFT / Shohin")
    for precision in ("float32", "bfloat16"):
        arguments = model_path("Q4_0"), precision
        contenders = {"ours": (shohin_tuner, arguments), "theirs": (peft_tuner, arguments)}
        ours, theirs = turns.race(contenders, tolerance=0.02)[0].values()
        row(precision, *map(milliseconds, (ours, theirs)), f"{theirs / ours:.2f}")


def language_memory():
    """The commands' peaks over all processes, each from an empty cache."""
    header("Command", "File", "Budget", "Peak, MiB", "Step")
    with tempfile.TemporaryDirectory(dir=models.FOLDER) as folder:
        with open(data := f"{folder}/text.txt", "w") as file:
            file.write(_text()[:6000])
        arguments = {
            "generate": ["Tell me about the sea.", "--max-tokens", "32", "--context", "512"],
            "fit": [data, "-o", f"{folder}/tuned.gguf", "--epochs", "1", "--batch-size", "1"],
        }
        for number, (name, kind, budget) in enumerate(BUDGETS):
            command = [sys.executable, "-m", "shohin.cli", name, model_path(kind), *arguments[name]]
            command += ["--threads", "2", "--json", *(["--memory", budget] if budget else [])]
            printed, peak = sampled(command, os.environ | {"SHOHIN_CACHE": f"{folder}/{number}"})
            step = json.loads(printed.splitlines()[-1]).get("step_seconds")
            row(name, kind, budget or "-", f"{peak / 2**20:.0f}", milliseconds(step))
