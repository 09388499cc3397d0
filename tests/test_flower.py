"""A Trainer as a Flower client. Servers listen on loopback only."""

import itertools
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
from PIL import Image

import shohin

# Flower reads these as it is imported. The processes that the tests start inherit them.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
os.environ.update(no_grpc_proxy="127.0.0.1")
common = pytest.importorskip("flwr.common", reason="Flower is in the extra shohin[flower]")
flower = pytest.importorskip("shohin.flower")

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


def test_a_client_app_can_hold_the_client():
    from flwr.app import Context, Message, Metadata, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.compat.common import recorddict_compat as records

    app = ClientApp(
        client_fn=lambda context: flower.TrainerClient(head_trainer(), (IMAGES, NUMBERS))
    )
    request = common.FitIns(flower.parameters_of(head_trainer()), {})
    metadata = Metadata(1, "id", 0, 1, "", "", time.time(), 60, "train")
    message = Message(records.fitins_to_recorddict(request, True), metadata=metadata)
    reply = app(message, Context(1, 1, {}, RecordDict(), {}))
    assert records.recorddict_to_fitres(reply.content, True).num_examples == 12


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


def test_the_manual_s_client_trains_a_round(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shohin.runtime.memory.resident", lambda: 120 << 20)  # As in a new process.
    Path("net.onnx").write_bytes(CLOTHES.read_bytes())
    for folder, name in itertools.product(("photos", "checks"), head_trainer().class_names[1:3]):
        Path(folder, name).mkdir(parents=True)
        Image.new("L", (28, 28), 90).save(Path(folder, name, "grey.png"))
    answers = []

    def one_round(server_address, client, insecure):
        sent = client.get_parameters(common.GetParametersIns({})).parameters
        answers.extend([sent, client.fit(common.FitIns(sent, {}))])

    monkeypatch.setattr(flower, "start_client", one_round)
    page = (Path(__file__).parents[1] / "docs" / "fleet.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    sent, answer = answers
    assert answer.num_examples == 2 and answer.parameters.tensors != sent.tensors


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


def test_the_example_beats_each_client_even_when_one_is_lost(tmp_path):
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    script = Path(__file__).parents[1] / "examples" / "flower" / "fleet.py"
    output = output_of(script, "-o", tmp_path / "merged.onnx", "--rounds=4", "--lose-client=3")
    assert "Round 3: lost 1, going on with 2" in output
    assert "Round 4: accuracy" in output
    alone = list(map(float, re.findall(r"alone: accuracy ([\d.]+)%", output)))
    merged = float(re.search(r"merged.onnx: accuracy ([\d.]+)%", output)[1])
    assert len(alone) == 3
    assert merged > max(alone) + 10
    peaks = re.findall(r"peak memory (\d+) MiB of (\d+)MiB", output)
    assert [int(peak) < int(budget) for peak, budget in peaks] == [True, True]
