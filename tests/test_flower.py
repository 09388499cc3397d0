"""A Trainer as a Flower client. Servers listen on loopback only."""

import os
import re
import socket
import subprocess
import sys
import time
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

import shohin
from examples.flower.loopback import run_app

# Flower reads these as it is imported. The processes that the tests start inherit them.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
os.environ.update(no_grpc_proxy="127.0.0.1")
common = pytest.importorskip("flwr.common", reason="Flower is in the extra shohin[flower]")
flower = pytest.importorskip("shohin.flower")

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, Metadata, RecordDict  # noqa: E402
from flwr.clientapp import ClientApp  # noqa: E402
from flwr.compat.common import recorddict_compat as records  # noqa: E402

ROOT = Path(__file__).parents[1]
CLOTHES = files("shohin") / "demo" / "clothes.onnx"
IMAGES = np.random.default_rng(0).random((12, 1, 28, 28), np.float32)
NUMBERS = np.arange(12) % 7

SERVER = """
import sys
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg
strategy = FedAvg(min_fit_clients=1, min_evaluate_clients=1, min_available_clients=1)
history = start_server(server_address=sys.argv[1], config=ServerConfig(4), strategy=strategy)
print(*(loss for _, loss in history.losses_distributed))
"""
CLIENT = """
import sys, numpy as np, shohin
from shohin.flower import TrainerClient, start_client
from shohin.runtime.memory import peak_resident
model = (
    b"[Model]\\nloss=mse\\n[Optimizer]\\nlearning_rate=1e-4\\n"
    b"[dense]\\ntype=fully_connected\\ninput_shape=2000\\nunit=2000"
)
data = (np.random.default_rng(0).random((16, 2000), np.float32),) * 2
def make(memory):
    return TrainerClient(shohin.Trainer(model, batch_size=8, memory=memory), data, data)
try:
    make("64MiB")
except shohin.MemoryBudgetError as error:
    budget = error.minimum + 2**20
start_client(server_address=sys.argv[1], client=make(budget), insecure=True, max_retries=8)
print(peak_resident(), budget)
"""


def head_trainer(**options):
    return shohin.Trainer(CLOTHES, optimizer=shohin.SGD(0.1), train="head", **options)


def test_a_round_sends_the_trained_tensors_and_equals_training_from_the_server_s():
    direct = head_trainer()
    sent = {name: array * 0.5 for name, array in direct.weights().items()}
    client = flower.TrainerClient(head_trainer(), (IMAGES, NUMBERS), (IMAGES[:5], NUMBERS[:5]))
    parameters = common.ndarrays_to_parameters(list(sent.values()))
    answer = client.fit(common.FitIns(parameters, {"epochs": 2}))
    scored = client.evaluate(common.EvaluateIns(parameters, {}))

    direct.set_weights(sent)
    expected = direct.evaluate((IMAGES[:5], NUMBERS[:5]))
    assert (scored.loss, scored.num_examples) == (expected.loss, 5)
    assert scored.metrics == {"accuracy": expected.accuracy}
    history = direct.fit((IMAGES, NUMBERS), 2)
    assert (answer.num_examples, answer.metrics["loss"]) == (12, history.epochs[-1].loss)
    arrays = common.parameters_to_ndarrays(answer.parameters)
    assert [len(array) for array in arrays] == [7, 7]
    for found, trained in zip(arrays, direct.weights().values(), strict=True):
        np.testing.assert_array_equal(found, trained)


def message(content, kind="train"):
    return Message(content, metadata=Metadata(1, "id", 0, 1, "", "", time.time(), 60, kind))


def adam_trainer(rate=0.01):
    return shohin.Trainer(CLOTHES, optimizer=shohin.Adam(rate), train="last:2", batch_size=4)


@pytest.mark.parametrize("is_old", [False, True])
def test_new_clients_go_on_as_one_trainer_would(is_old):
    def make_client(context):
        kept = {"context": context} if is_old else {}
        return flower.TrainerClient(adam_trainer(0.5), (IMAGES, NUMBERS), **kept)

    app = ClientApp(client_fn=make_client) if is_old else flower.client_app(make_client)
    direct, context = adam_trainer(), Context(1, 1, {}, RecordDict(), {})
    for config in ({"lr": 0.01}, {"lr": 0.01, "epochs": 2}, {"lr": 0.01}):
        if is_old:
            request = common.FitIns(flower.parameters_of(direct), config)
            reply = app(message(records.fitins_to_recorddict(request, True)), context).content
            found = common.parameters_to_ndarrays(
                records.recorddict_to_fitres(reply, True).parameters
            )
        else:
            sent = RecordDict({"model": flower.arrays_of(direct), "any": ConfigRecord(config)})
            found = app(message(sent), context).content["model"].to_numpy_ndarrays()
        direct.fit((IMAGES, NUMBERS), config.get("epochs", 1))
        for array, expected in zip(found, direct.weights().values(), strict=True):
            np.testing.assert_array_equal(array, expected)


def test_what_a_message_cannot_get_is_named():
    client, context = (
        flower.TrainerClient(head_trainer(), (IMAGES, NUMBERS)),
        Context(1, 1, {}, RecordDict(), {}),
    )
    sent = RecordDict({"arrays": flower.arrays_of(head_trainer())})
    assert "no validation data" in client.reply(message(sent, "evaluate"), context).error.reason
    sent["config"] = ConfigRecord({"proximal-mu": 0.1})
    with pytest.raises(shohin.UnsupportedError, match="FedProx"):
        client.reply(message(sent), context)


def test_records_go_by_name_or_else_in_order():
    trainer = head_trainer()
    halves = {name: array / 2 for name, array in trainer.weights().items()}
    named = ArrayRecord({name: Array(halves[name]) for name in reversed(halves)})
    for record in (named, ArrayRecord(list(halves.values()))):
        flower.load_parameters(trainer := head_trainer(), record)
        np.testing.assert_equal(trainer.weights(), halves)
    with pytest.raises(shohin.InputError, match="sent 'a', which this trainer does not train"):
        flower.load_parameters(trainer, ArrayRecord(dict(zip("ab", named.values(), strict=True))))


def test_the_manual_s_app_runs_on_a_superlink_and_two_supernodes(tmp_path):
    """It must end where two long-lived trainers and an average do."""
    page, app = (ROOT / "docs" / "fleet.md").read_text(), tmp_path / "app"
    app.mkdir()
    for name, language in (("fleet.py", "python"), ("pyproject.toml", "toml")):
        text = re.search(rf"```{language}\n(.*?)```", page, re.S)[1]
        (app / name).write_text(text.replace("/srv", str(tmp_path)))
    (tmp_path / "net.onnx").write_bytes(CLOTHES.read_bytes())
    parts = [(IMAGES[:3], NUMBERS[:3]), (IMAGES[3:], NUMBERS[3:])]
    paths = [str(tmp_path / f"{number}.npz") for number in range(2)]
    for path, (x, y) in zip(paths, parts, strict=True):
        np.savez(path, x=x, y=y)
    log = run_app(app, [{"photos": path, "checks": path} for path in paths])
    assert log.count("Received 2 results and 0 failures") == 4, log

    devices = [shohin.Trainer(CLOTHES, train="last:2") for _ in parts]
    merged = first = devices[0].weights()
    for _ in range(2):
        for device, part in zip(devices, parts, strict=True):
            device.set_weights(merged)
            device.fit(part, 1)
        few, many = (device.weights() for device in devices)
        merged = {name: few[name] / 4 + many[name] * 3 / 4 for name in merged}
    for name, found in shohin.Trainer(tmp_path / "merged.onnx", train="last:2").weights().items():
        assert np.linalg.norm(found - merged[name]) < 0.01 * np.linalg.norm(
            merged[name] - first[name]
        )


def test_a_client_without_validation_data_abstains():
    client = flower.TrainerClient(head_trainer(), (IMAGES, NUMBERS))
    parameters = client.get_parameters(common.GetParametersIns({})).parameters
    status = client.evaluate(common.EvaluateIns(parameters, {})).status
    assert status.code == common.Code.EVALUATE_NOT_IMPLEMENTED


def test_another_model_s_tensors_are_refused():
    with pytest.raises(shohin.InputError, match="sent 8 tensors, but this trainer has 2"):
        flower.load_parameters(head_trainer(), flower.parameters_of(shohin.Trainer(CLOTHES)))


def test_a_device_with_some_of_the_classes_keeps_the_fleet_s_numbering():
    named, numbered = head_trainer(), head_trainer()
    request = common.FitIns(flower.parameters_of(named), {})
    labels = [named.class_names[number] for number in [2, 5] * 6]
    answers = [
        flower.TrainerClient(trainer, (IMAGES, y)).fit(request).parameters.tensors
        for trainer, y in ((named, labels), (numbered, [2, 5] * 6))
    ]
    assert answers[0] == answers[1]


def test_names_that_only_the_device_knows_are_refused():
    with pytest.raises(shohin.InputError, match="number them its own way"):
        flower.TrainerClient(head_trainer(classes=2), (IMAGES, ["cat", "dog"] * 6))


def test_a_state_folder_is_refused(tmp_path):
    with pytest.raises(shohin.InputError, match="state folder"):
        flower.TrainerClient(head_trainer(state=tmp_path), (IMAGES, NUMBERS))


def output_of(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_smallest_budget_holds_while_large_tensors_travel():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    server = subprocess.Popen([sys.executable, "-c", SERVER, address], stdout=subprocess.PIPE)
    try:
        peak, budget = map(int, output_of("-c", CLIENT, address).split())
        losses = list(map(float, server.communicate(timeout=60)[0].split()))
    finally:
        server.kill()
    assert len(losses) == 4
    assert losses == sorted(losses, reverse=True)
    assert peak <= budget


def test_the_example_beats_each_device_alone(tmp_path):
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    script = ROOT / "examples" / "flower" / "fleet.py"
    output = output_of(script, "-o", tmp_path / "merged.onnx", "--rounds=2")
    assert output.count("Received 3 results and 0 failures") == 2
    alone = list(map(float, re.findall(r"alone: accuracy ([\d.]+)%", output)))
    merged = float(re.search(r"merged.onnx: accuracy ([\d.]+)%", output)[1])
    assert len(alone) == 3
    assert merged > max(alone) + 10
