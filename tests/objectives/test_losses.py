"""Each loss and its gradients against PyTorch's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import shohin
from shohin.compiler.bundles import Choices
from shohin.training.trainer import session_of
from tests.objectives.support import check, classes, model_of, normal

DENSE = {"v": normal(5, 6), "w": normal(6, 4)}
TAGGER = model_of(
    "(float[N,7,5] x) => (float[N,7,4] y) { a = MatMul(x, v) h = Tanh(a) y = MatMul(h, w) }",
    **DENSE,
)
TWO_WEIGHTS = DENSE | {"u": normal(6, 2)}
TWO = model_of(
    """(float[N,5] x) => (int64[N] label, float[N,4] kind, float[N,2] box) {
        a = MatMul(x, v) h = Tanh(a) z = MatMul(h, w) kind = Softmax(z) box = MatMul(h, u)
        label = ArgMax <axis = 1, keepdims = 0> (kind) }""",
    **TWO_WEIGHTS,
)
TOKENS, ROWS = normal(6, 7, 5, scale=1), normal(6, 5, scale=1)


def scores(x, v, w):
    return (x @ v).tanh() @ w


def in_micro_batches(trainer, x, y, size):
    session = session_of(trainer)
    _, _, shapes = session.feeding.batch(x, y)
    session.settled[tuple(shapes)] = Choices(micro_batch=size)
    session.ready(shapes, 0)
    assert session.main.bundle.choices.micro_batch == size
    return trainer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ignore_label": 2, "label_smoothing": 0.2, "class_weights": [1, 3, 0.5, 2]},
    ],
)
def test_cross_entropy_is_a_mean_over_the_whole_batchs_counted_labels(options):
    ignored, y = options.get("ignore_label", -100), classes(4, 6, 7)
    y[np.arange(7) >= np.c_[[7, 2, 0, 0, 5, 1]]] = ignored
    weights = options.get("class_weights") and torch.tensor(options["class_weights"])

    def reference(x, y, v, w):
        return F.cross_entropy(
            *(scores(x, v, w).transpose(1, 2), y, weights),
            ignore_index=ignored,
            label_smoothing=options.get("label_smoothing", 0),
        )

    whole = reference(*map(torch.tensor, (TOKENS, y, *DENSE.values())))
    right = scores(*map(torch.tensor, (TOKENS, *DENSE.values()))).argmax(2).numpy() == y
    result = shohin.Trainer(TAGGER, batch_size=4, **options).evaluate((TOKENS, y))
    assert result.loss == pytest.approx(whole.item(), 1e-5)
    assert result.accuracy == pytest.approx(right[y != ignored].mean())
    trainer = in_micro_batches(shohin.Trainer(TAGGER, **options), TOKENS, y, 2)
    check(trainer, TOKENS, y, DENSE, reference)
    assert trainer.step(TOKENS, np.full_like(y, ignored)) == 0


def test_class_weights_on_rows_of_probabilities_and_balanced_ones():
    model = model_of("(float[N,5] x) => (float[N,4] y) { y = MatMul(x, w) }", w=normal(5, 4))
    y, weights = np.array([0, 0, 0, 1, 1, 3]), [2 / 3, 1, 1, 2]
    trainer = shohin.Trainer(model, class_weights="balanced", optimizer=shohin.SGD(0))
    with pytest.raises(shohin.InputError, match="call fit first"):
        trainer.step(ROWS, y)
    trainer.fit((ROWS, y), epochs=1)

    def reference(x, y, w):
        return F.cross_entropy(x @ w, y, torch.tensor(weights))

    for labels in (y, torch.tensor(normal(6, 4)).softmax(1).numpy()):
        check(trainer, ROWS, labels, {"w": normal(5, 4)}, reference)


def test_each_output_has_a_loss_of_its_own():
    y = {"box": normal(6, 2), "kind": classes(4, 6)}

    def reference(x, y, v, w, u):
        kind = F.cross_entropy(scores(x, v, w), y["kind"], label_smoothing=0.1)
        return kind + F.mse_loss(scores(x, v, u), y["box"])

    trainer = shohin.Trainer(TWO, {"box": "mse", "kind": "cross_entropy"}, label_smoothing=0.1)
    check(trainer, ROWS, y, TWO_WEIGHTS, reference)
    assert trainer.fit((ROWS, y), epochs=1).epochs[0].accuracy is not None
    with pytest.raises(shohin.InputError, match="'box'"):
        trainer.step(ROWS, {"kind": y["kind"]})


def test_a_label_before_the_probabilities_is_passed_over():
    trainer = shohin.Trainer(TWO, train=["v", "w"])
    check(
        trainer, ROWS, classes(4, 6), DENSE, lambda x, y, v, w: F.cross_entropy(scores(x, v, w), y)
    )


def contrastive(outputs, labels):
    points = outputs["box"]
    distances = np.linalg.norm(points[:, None] - points[None], axis=-1)
    same = labels["group"][:, None] == labels["group"][None]
    near = np.mean(np.where(same, distances, np.clip(1 - distances, 0, None)) ** 2)
    chances = outputs["kind"][np.arange(len(points)), labels["group"]]
    return near - np.log(chances[labels["known"]]).mean()


def contrastive_in_pytorch(x, y, v, w, u):
    distances = torch.cdist(scores(x, v, u), scores(x, v, u))
    same = y["group"][:, None] == y["group"][None]
    near = (torch.where(same, distances, (1 - distances).clamp(0)) ** 2).mean()
    return near + F.cross_entropy(scores(x, v, w)[y["known"]], y["group"][y["known"]])


@pytest.mark.parametrize(("samples", "micro_batch"), [(5, 0), (6, 2)])
def test_a_function_may_mix_samples_even_in_micro_batches(samples, micro_batch):
    x, y = ROWS[:samples], {"group": classes(3, samples), "known": np.arange(samples) != 1}
    trainer = shohin.Trainer(TWO, contrastive, batch_size=6)
    trainer = in_micro_batches(trainer, x, y, micro_batch) if micro_batch else trainer
    check(trainer, x, y, TWO_WEIGHTS, contrastive_in_pytorch)


def test_a_checkpoint_knows_the_functions_formula(tmp_path):
    def fitted(power, epochs):
        def loss(outputs, labels):
            return np.abs(outputs["box"] - labels).sum(1) ** power

        with shohin.Trainer(TWO, loss, train=["u"], state=tmp_path) as trainer:
            return trainer.fit((ROWS, normal(6, 2)), epochs)

    first = fitted(2, 1)
    assert fitted(2, 2).epochs[0] == first.epochs[0]
    with pytest.raises(shohin.CheckpointError, match="formula"):
        fitted(1.5, 3)


def test_ctc_averages_as_pytorch_does():
    y = np.array([[1, 2, 3], [2, 2, -100], [3, -100, -100], [-100] * 3, [1, 1, 1], [3, 1, -100]])

    def reference(x, y, v, w):
        logarithms = scores(x, v, w).log_softmax(2).transpose(0, 1)
        return F.ctc_loss(logarithms, y.clamp(0), [7] * 6, (y >= 0).sum(1).tolist())

    trainer = shohin.Trainer(TAGGER, "ctc")
    check(trainer, TOKENS, y, DENSE, reference)
    with pytest.raises(shohin.InputError, match="needs 9 steps of time"):
        trainer.step(TOKENS, np.ones((6, 5), int))


def test_reconstruct_needs_no_labels_even_behind_frozen_layers():
    weights = {"v": normal(35, 6), "w": normal(6, 35)}
    model = model_of(
        """(float[N,7,5] x) => (float[N,35] y) {
            f = Flatten(x) a = MatMul(f, v) h = Tanh(a) y = MatMul(h, w) }""",
        **weights,
    )

    def reference(x, y, v, w):
        return F.mse_loss(scores(x.flatten(1), v, w), x.flatten(1))

    check(shohin.Trainer(model, "reconstruct"), TOKENS, None, weights, reference)
    trainer = shohin.Trainer(model, "reconstruct", shohin.SGD(0), train="head")
    expected = reference(torch.tensor(TOKENS), None, *map(torch.tensor, weights.values())).item()
    for epoch in trainer.fit(TOKENS, epochs=2).epochs:
        assert epoch.loss == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"loss": "mse", "label_smoothing": 0.1}, "is for the loss cross_entropy"),
        ({"label_smoothing": 2}, "from 0 to 1"),
        ({"class_weights": [1, -1, 1, 1]}, "a number from 0 for each class"),
        ({"class_weights": [1, 2]}, "2 numbers, for 4 classes"),
        ({"loss": {"knid": "mse"}}, "names no output"),
        ({"loss": {"kind": "output:box"}}, "cannot be"),
        ({"loss": lambda outputs, labels: outputs["box"]}, "one number, or one for each sample"),
        ({"loss": lambda outputs, labels: labels.sum()}, "does not use"),
        ({"loss": lambda outputs, labels: outputs["bx"]}, "line .*KeyError"),
    ],
)
def test_options_that_cannot_hold_are_refused(options, words):
    with pytest.raises(shohin.InputError, match=words):
        shohin.Trainer(TWO, **options).step(ROWS, classes(4, 6))
