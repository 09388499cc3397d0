"""Fine-tune all-MiniLM-L6-v2 with LoRA inside 256 MiB, and run the result in ONNX Runtime.

    pip install huggingface_hub onnxruntime
    python examples/minilm_lora.py [FOLDER]

The task is to tell which of four things a generated voice command is about. The encoder has no
classifier, so `prepare` first gives it mean pooling and a dense layer. Each stage runs in a
process of its own, so that the peak which `train` prints is that of training alone.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TOKENS = 24
TOPICS = [
    ["lamp", "lights", "bulb", "ceiling light", "spotlight", "night light"],
    ["heating", "furnace", "temperature", "fireplace", "boiler", "stove"],
    ["music", "radio", "song", "tune", "podcast", "album"],
    ["door", "gate", "lock", "latch", "front entrance", "hatch"],
]
VERBS = ["check", "see to", "sort out", "deal with", "look at", "do something about"]
PLACES = ["in the kitchen", "upstairs", "in my room", "in the hall", "right now", "before dinner"]


def sentences(count, things, seed):
    random = np.random.default_rng(seed)
    labels = random.integers(len(TOPICS), size=count)
    words = [(VERBS, TOPICS[label][things], PLACES) for label in labels]
    return [
        "[CLS] please {} the {} {} . [SEP]".format(*map(random.choice, each)) for each in words
    ], labels


def prepare(folder):
    import onnx
    from huggingface_hub import hf_hub_download

    # Every word of the task is one token, so the vocabulary is all the tokenizer that it needs.
    tokenizer = json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_text())
    vocabulary = tokenizer["model"]["vocab"]
    # The test sentences name things that training never saw.
    for name, count, things in (("train", 256, slice(4)), ("test", 128, slice(4, None))):
        texts, labels = sentences(count, things, seed=count)
        ids = np.array(
            [
                [vocabulary[word] for word in (text + " [PAD]" * TOKENS).split()[:TOKENS]]
                for text in texts
            ]
        )
        np.savez(folder / f"{name}.npz", ids=ids, mask=np.sign(ids), labels=labels)

    model = onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    head = onnx.parser.parse_graph("""head () => (float[batch_size, 4] logits) {
        present = Cast<to = 1>(attention_mask)
        column = Unsqueeze<axes = [2]>(present)
        masked = Mul(last_hidden_state, column)
        total = ReduceSum<axes = [1], keepdims = 0>(masked)
        count = ReduceSum<axes = [1]>(present)
        mean = Div(total, count)
        logits = Gemm<transB = 1>(mean, head_weight, head_bias)
    }""")
    model.graph.node.extend(head.node)
    for name, shape in (("head_weight", (4, 384)), ("head_bias", (4,))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(shape, "f4"), name))
    model.graph.output[0].CopyFrom(head.output[0])
    onnx.save(model, folder / "classifier.onnx")


def examples(path):
    with np.load(path) as data:
        ids, mask, labels = data["ids"], data["mask"], data["labels"]
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}, labels


def train(folder):
    import resource

    import shohin

    trainer = shohin.Trainer(
        folder / "classifier.onnx", train="lora:8", classes=len(TOPICS), memory="256MiB"
    )
    test = examples(folder / "test.npz")
    print(f"Before: {trainer.evaluate(test).accuracy:.0%} of the test sentences")
    trainer.fit(examples(folder / "train.npz"), epochs=2)
    print(f"After: {trainer.evaluate(test).accuracy:.0%}")
    trainer.export(folder / "tuned.onnx")
    print(trainer.plan)
    print(f"Measured peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.1f} MiB")


def check(folder):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    inputs, labels = examples(folder / "test.npz")
    (logits,) = onnxruntime.InferenceSession(folder / "tuned.onnx").run(None, inputs)
    print(f"The export, in ONNX Runtime: {np.mean(logits.argmax(1) == labels):.0%}")


if __name__ == "__main__":
    stages = {stage.__name__: stage for stage in (prepare, train, check)}
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "build/minilm")
    if len(sys.argv) > 2:
        stages[sys.argv[2]](folder)
    else:
        folder.mkdir(parents=True, exist_ok=True)
        for name in stages:
            subprocess.run([sys.executable, __file__, folder, name], check=True)
