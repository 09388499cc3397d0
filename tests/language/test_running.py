"""Logits against exact arithmetic and llama.cpp, and what `generate` does with them."""

import itertools
import logging

import numpy as np
import pytest

import shohin
from shohin.language.sampling import Sampler, Stream
from tests.language.building import build, divergence, exact_logits, read

IDS = np.random.default_rng(0).integers(4, 280, 45).tolist()
K_TYPES = ("Q6_K", "Q2_K", "Q3_K", "Q4_K", "Q5_K")


def with_scaled_frequencies(tensors):
    tensors["rope_freqs.weight"] = np.linspace(1, 8, 8, dtype=np.float32), None


MODELS = {
    "llama": {"edit": with_scaled_frequencies, "kinds": ("F32", "F16", "BF16")},
    "qwen2": {"kinds": ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"), "tied": False},
    "qwen3": {"kinds": K_TYPES, "width": 256, "layers": 1},
}


def peer_logits(path, ids, **options):
    llama_cpp = pytest.importorskip("llama_cpp")
    peer = llama_cpp.Llama(
        str(path), logits_all=True, n_threads=1, n_threads_batch=1, verbose=False, **options
    )
    peer.eval(ids)
    return np.array(peer.scores[: len(ids)])


@pytest.fixture(scope="module", params=MODELS)
def judged(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    build(path, request.param, **MODELS[request.param])
    return path, exact_logits(*read(path), IDS), shohin.LanguageModel(path, threads=1).logits(IDS)


def test_logits_are_near_exact_arithmetic(judged):
    _, exact, found = judged
    assert (found.dtype, found.shape) == (np.float32, exact.shape)
    assert divergence(exact, found) < 3e-3 < divergence(exact[1:], found[:-1]) / 100


def test_logits_stray_little_further_than_llama_cpp(judged):
    path, exact, found = judged
    theirs = divergence(exact, peer_logits(path, IDS))
    assert theirs < 1e-2
    assert divergence(exact, found) <= max(1.5 * theirs, 1e-4)


@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_stretched_positions(tmp_path, kind):
    scaling = {"type": kind, "factor": 4.0, "original_context_length": 64}
    scaling = {f"qwen2.rope.scaling.{key}": value for key, value in scaling.items()}
    path = build(tmp_path / "model.gguf", "qwen2", layers=1, metadata=scaling)
    found = shohin.load(path, threads=1).run(np.array([IDS]))["logits"][0]
    theirs = peer_logits(path, IDS)
    assert divergence(theirs, found) < 1e-4 < divergence(exact_logits(*read(path), IDS), found) / 10


def greedy(model, prompt, count, **options):
    return list(model.generate(prompt, count, temperature=0, ignore_end=True, **options))


@pytest.mark.parametrize("length", [1, 2, 45, 170])
def test_generating_follows_the_logits_whatever_was_read_before(tiny, language, length):
    prompt = (IDS * 4)[:length]
    written = [token.id for token in greedy(language, prompt, 5)]
    exact = exact_logits(*read(tiny), prompt + written)
    assert written == exact[length - 1 : -1].argmax(1).tolist()


def test_a_conversation_reads_only_what_is_new(language, monkeypatch):
    greedy(language, IDS, 1)
    calls, run = [], language._model.run
    monkeypatch.setattr(language._model, "run", lambda inputs: calls.append(inputs) or run(inputs))
    greedy(language, [*IDS[:40], 5, 6, 7], 1)
    assert [int(inputs["position"]) for inputs in calls] == [40]


def test_generations_may_interleave(language):
    prompts = IDS[:5], IDS[:3] + IDS[20:24]
    apart = [greedy(language, prompt, 4) for prompt in prompts]
    together = zip(
        *(language.generate(prompt, 4, temperature=0) for prompt in prompts), strict=True
    )
    assert list(together) == list(zip(*apart, strict=True))


def test_a_full_context_is_a_clear_stop(language, caplog):
    with caplog.at_level(logging.WARNING):
        answer = language.generate([5] * 253, ignore_end=True)
        assert (len(list(answer)), answer.ended) == (3, "context")
    assert "context of 256 tokens is full" in caplog.text
    with pytest.raises(shohin.InputError, match="257 tokens, and the context holds 256"):
        language.generate([5] * 256)


def test_the_end_token_ends_an_answer_unless_ignored(language, monkeypatch):
    chosen = itertools.cycle([70, 71, 2, 72])
    monkeypatch.setattr(Sampler, "choose", lambda *_: next(chosen))
    assert [token.id for token in language.generate("a", 4, ignore_end=True)] == [70, 71, 2, 72]
    answer = language.generate("a")
    assert ([token.id for token in answer], answer.ended) == ([70, 71], "end")


def test_a_seed_repeats_an_answer(language):
    answers = [list(language.generate("the", 12, 2.0, seed=seed)) for seed in (1, 1, 2)]
    assert answers[0] == answers[1] != answers[2]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "expected"),
    [
        (1, 0, 1, [0.1, 0.4, 0.2, 0.3]),
        (1, 2, 1, [0, 4 / 7, 0, 3 / 7]),
        (0.5, None, 0.8, [0, 16 / 29, 4 / 29, 9 / 29]),
        (1, 40, 0, [0, 1, 0, 0]),
        (1e-320, 40, 1, [0, 1, 0, 0]),
    ],
)
def test_sampling_has_the_stated_distribution(temperature, top_k, top_p, expected):
    sampler, logits = Sampler(temperature, top_k, top_p, 0), np.log(np.float32([1, 4, 2, 3]))
    shares = np.bincount([sampler.choose(logits) for _ in range(2000)], minlength=4) / 2000
    np.testing.assert_allclose(shares, expected, atol=0.03)
    assert not shares[np.equal(expected, 0)].any()


def test_streams_keep_characters_whole_and_end_before_a_stop():
    random = np.random.default_rng(0)
    for _ in range(300):
        text = "".join(random.choice(list("ab é😀"), 12))
        stops = ["".join(random.choice(list("abé😀"), 3)) for _ in range(2)]
        encoded, stream, passed = text.encode(), Stream(stops), []
        cuts = [0, *sorted(random.integers(0, len(encoded), 14)), len(encoded)]
        for number, (start, end) in enumerate(itertools.pairwise(cuts)):
            passed += stream.add(number, encoded[start:end])
            if stream.stopped:
                break
        passed += stream.held
        seen = encoded[:end].decode(errors="ignore")
        found = [seen.find(stop) for stop in stops if stop in seen]
        assert stream.stopped == any(stop in text for stop in stops)
        assert "".join(token.text for token in passed) == text[: min(found, default=None)]
        assert [token.id for token in passed] == list(range(len(passed)))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": [1, 9999]}, "9999 is no token"),
        ({"prompt": [1.5]}, "list of token ids"),
        ({"prompt": ["hello"]}, "list of token ids"),
        ({"prompt": "\ud83d"}, "part of a character"),
        ({"prompt": [{"role": "human", "content": "a"}]}, 'message 1 needs a "role"'),
        ({"prompt": [{"role": "user"}]}, 'message 1 needs text as its "content"'),
        ({"prompt": "a", "temperature": -1}, "temperature"),
        ({"prompt": "a", "top_p": 95}, "top_p"),
        ({"prompt": "a", "max_tokens": -1}, "max_tokens"),
        ({"prompt": "a", "stop": [""]}, "stop"),
    ],
)
def test_bad_arguments_are_named_at_the_call(language, arguments, complaint):
    with pytest.raises(shohin.InputError, match=complaint):
        language.generate(**arguments)


def test_a_budget_changes_no_token_or_is_refused(tiny, language, monkeypatch):
    monkeypatch.setattr("shohin.language.model.resident", lambda: 40 << 20)  # As in a new process.
    budgeted = shohin.LanguageModel(tiny, threads=1, context=80, memory="128MiB")
    assert greedy(budgeted, (IDS * 2)[:77], 3) == greedy(language, (IDS * 2)[:77], 3)
    with pytest.raises(shohin.MemoryBudgetError, match="smallest budget"):
        shohin.LanguageModel(tiny, threads=1, memory="32MiB").logits([1])


def test_a_file_without_a_tokenizer_continues_ids(tmp_path):
    model = shohin.LanguageModel(build(tmp_path / "ids.gguf", layers=1, tokenizer=None), threads=1)
    assert [token.text for token in model.generate([3], 2)] == ["", ""]
    with pytest.raises(shohin.ModelError, match="lacks tokenizer"):
        model.generate("text")
