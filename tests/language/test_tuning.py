"""LoRA on quantised files, against exact arithmetic, PEFT and llama.cpp."""

import json

import numpy as np
import onnxruntime
import pytest

import shohin
from shohin.training.trainer import session_of
from tests.deploy.exports import shohin as command
from tests.formats.onnx.decoder import decoder
from tests.language.building import build, divergence, exact_logits, log_softmax, read
from tests.language.test_running import peer_logits

IDS = np.random.default_rng(1).integers(4, 280, (2, 13))
FACTS = {"the cat?": "sat", "the dog?": "1234"}


def asking(question):
    return [{"role": "user", "content": question}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build(tmp_path_factory.mktemp("tuning") / "base.gguf", kinds=["Q4_0"], tied=False)


@pytest.fixture(scope="module")
def trainer(model):
    """With factors that are far from their start, so that both have gradients."""
    trainer, random = shohin.Trainer(model, batch_size=2, threads=1), np.random.default_rng(0)
    weights = trainer.weights()
    trainer.set_weights({name: random.normal(0, 0.1, each.shape) for name, each in weights.items()})
    return trainer


def merged(model, factors):
    metadata, weights = read(model)
    for name in {name.rpartition(".")[0] for name in factors}:
        weights[name] += (factors[f"{name}.lora_a"] @ factors[f"{name}.lora_b"]).T
    return metadata, weights


def exact_loss(metadata, weights, rows, labels):
    logs = [log_softmax(exact_logits(metadata, weights, row)) for row in rows]
    pairs = (pair for each, row in zip(logs, labels) for pair in zip(each, row))  # noqa: B905
    return -np.mean([scores[label] for scores, label in pairs if label >= 0])


def test_every_projection_has_rank_eight_by_default(trainer):
    shapes = {name: each.shape for name, each in trainer.weights().items()}
    assert len(shapes) == 2 * 7 * 2
    assert [shapes[f"blk.1.ffn_down.weight.lora_{n}"] for n in "ab"] == [(96, 8), (8, 64)]


def test_the_loss_is_the_mean_over_the_tokens_that_count(model, trainer):
    exact = merged(model, trainer.weights())
    rows = [IDS[0], IDS[1, :5], IDS[1, :9]]
    result, expected = trainer.evaluate(rows), exact_loss(*exact, rows, [r[1:] for r in rows])
    assert (result.loss, result.perplexity) == pytest.approx((expected, np.exp(expected)), 1e-4)
    labels = np.where(IDS % 3, IDS[::-1], -100)
    expected = exact_loss(*exact, IDS, labels)
    assert trainer.evaluate((IDS, labels)).loss == pytest.approx(expected, 1e-4)


def test_gradients_match_finite_differences(model, trainer):
    factors, gradients = trainer.weights(), trainer.gradients(IDS)
    random = np.random.default_rng(2)
    for name in ("blk.0.attn_k.weight.lora_a", "blk.1.ffn_up.weight.lora_b"):
        step = random.standard_normal(factors[name].shape) * 1e-5
        losses = [
            exact_loss(*merged(model, factors | {name: factors[name] + each}), IDS, IDS[:, 1:])
            for each in (step, -step)
        ]
        assert (gradients[name] * step).sum() == pytest.approx(np.subtract(*losses) / 2, 2e-3)


def test_gradients_are_pefts(model, trainer, tmp_path):
    peft, transformers, torch = map(pytest.importorskip, ("peft", "transformers", "torch"))
    trainer.export_adapter(tmp_path / "adapter")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        model.parent, gguf_file=model.name, dtype=torch.float32
    )
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
    theirs(torch.tensor(IDS), labels=torch.tensor(IDS)).loss.backward()
    # The gradients go through the export too, which names them and orders their rows.
    factors = trainer.weights()
    trainer.set_weights(trainer.gradients(IDS))
    trainer.export_adapter(tmp_path / "gradients")
    trainer.set_weights(factors)
    ours = peft.load_peft_weights(str(tmp_path / "gradients"))
    expected = {n.replace(".default", ""): p.grad for n, p in theirs.named_parameters()}
    assert ours.keys() == {name for name, each in expected.items() if each is not None}
    for name, gradient in ours.items():
        np.testing.assert_allclose(gradient, expected[name], atol=1e-4 * gradient.abs().max())


@pytest.mark.parametrize("name", ["merged.gguf", "adapter.gguf"])
def test_llama_cpp_runs_what_was_learnt(model, trainer, tmp_path, name):
    path, ids = tmp_path / name, IDS[0].tolist()
    if name == "merged.gguf":
        trainer.export(path)
        found = peer_logits(path, ids)
    else:
        trainer.export_adapter(path)
        found = peer_logits(model, ids, lora_path=str(path))
    exact = exact_logits(*merged(model, trainer.weights()), ids)
    assert divergence(exact, found) < divergence(exact, exact_logits(*read(model), ids)) / 100


def test_fit_learns_facts_that_generate_tells(model, tmp_path, capsys):
    chats = [[*asking(q), {"role": "assistant", "content": a}] for q, a in FACTS.items()]
    data, tuned, adapter = (tmp_path / name for name in ("chats.jsonl", "tuned.gguf", "adapter"))
    data.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    options = ["--val", data, "--save-adapter", adapter, "--report", tmp_path / "report.html"]
    options += ["--batch-size", 2, "--epochs", 40, "--lr", 5e-3, "--threads", 1]
    assert "perplexity 1.0" in command("fit", model, data, "-o", tuned, *options)
    assert "perplexity" in (tmp_path / "report.html").read_text()
    for question, answer in FACTS.items():
        for which in ([tuned], [model, "--adapter", adapter]):
            said = command("generate", *which, question, "--temperature", 0, "--threads", 1)
            assert said == f"{answer}\n"


@pytest.mark.parametrize(
    ("batch", "complaint"),
    [
        ([[1, 9999]], "9999 is no token"),
        ([[1.5, 2]], "whole numbers"),
        ([[5] * 257], "257 tokens, and a sample may have 256"),
        (([[1, 2]], [[1]]), "2 ids, and 1 labels"),
        ([[5], [6]], "no token to predict"),
    ],
)
def test_a_bad_batch_is_named(trainer, batch, complaint):
    with pytest.raises(shohin.InputError, match=complaint):
        trainer.gradients(batch)


def test_options_for_other_models_are_refused(model):
    with pytest.raises(shohin.InputError, match="augment does not apply"):
        shohin.Trainer(model, augment="flip")


def test_lora_over_an_onnx_decoders_blocks(tmp_path):
    caches = [np.zeros((2, 2, 0, 16), np.float32)] * 2
    inputs, labels = [IDS % 50, np.ones_like(IDS), *caches], IDS[::-1] % 50
    contents, losses = decoder(layers=1).SerializeToString(), []
    for _ in range(2):  # An export can be tuned again.
        trainer = shohin.Trainer(
            contents, train="lora:2", optimizer=shohin.Adam(0.03), batch_size=2, threads=1
        )
        assert trainer.weights()["down_weight0.lora_a"].shape == (96, 2)
        losses += [trainer.step(inputs, labels) for _ in range(10)]
        trainer.export(tmp_path / "tuned.onnx")
        contents = (tmp_path / "tuned.onnx").read_bytes()
    session = onnxruntime.InferenceSession(contents)
    named = {each.name: array for each, array in zip(session.get_inputs(), inputs, strict=True)}
    logs = log_softmax(session.run(["logits"], named)[0])
    found = -np.take_along_axis(logs, labels[..., None], 2).mean()
    assert found == pytest.approx(trainer.step(inputs, labels), 1e-3)
    assert found < losses[10] < losses[0] * 0.9


def test_batches_of_other_lengths_share_one_program(model, trainer, caplog):
    rows = [np.resize(IDS, length) for length in (60, 50, 40, 33, 20, 9)]
    expected = exact_loss(*merged(model, trainer.weights()), rows, [row[1:] for row in rows])
    assert trainer.evaluate(rows).loss == pytest.approx(expected, 1e-4)
    assert "compiles again" not in caplog.text


def test_a_batch_can_be_cut_into_micro_batches(trainer):
    trainer.gradients(IDS)
    assert session_of(trainer).main.behaviour.divisible
