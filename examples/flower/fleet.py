"""Three devices, each with different Fashion-MNIST classes, train one model through Flower.

    python examples/flower/fleet.py -o merged.onnx

This process is the server. It starts each client as a process of its own, on loopback.
"""

import argparse
import gzip
import os
import signal
import socket
import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

# Flower reads these as it is imported, here and in the clients.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
os.environ.setdefault("FLWR_LOG_LEVEL", "ERROR")
os.environ["no_grpc_proxy"] = "127.0.0.1"  # noqa: SIM112

import numpy as np
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

import shohin
from shohin.flower import TrainerClient, load_parameters, parameters_of, start_client
from shohin.runtime.memory import peak_resident

CLASSES = ([0, 1, 5, 8], [2, 3, 7], [4, 6, 9])  # What each device has seen.
IMAGES_PER_CLASS = 100
TEST_IMAGES = 2000
PATIENCE = 120  # Seconds to wait for a client's answer.


def make_trainer(memory=None):
    """The same on every device: a network of seven classes, with a new classifier of ten."""
    return shohin.Trainer(
        files("shohin") / "demo" / "clothes.onnx",
        optimizer=shohin.SGD(0.01),
        batch_size=16,
        train="last:2",
        classes=10,
        memory=memory,
        threads=1,
    )


def client(options):
    trainer = make_trainer(options.memory)
    kind = Vanishing if options.lose_client else TrainerClient
    device = kind(trainer, options.client)
    start_client(server_address=options.address, client=device, insecure=True, max_retries=8)
    print(f"{options.client.stem}: peak memory {peak_resident() >> 20} MiB of {options.memory}")


class Vanishing(TrainerClient):
    """A device whose power fails when it has trained for the round, but not yet answered."""

    def fit(self, ins):
        answer = super().fit(ins)
        if ins.config["round"] == ins.config["lost round"]:
            os.kill(os.getpid(), signal.SIGKILL)
        return answer


class Averaging(FedAvg):
    """Waits for the whole fleet at first, and then goes on with whoever is left."""

    def __init__(self, processes, **options):
        super().__init__(**options)
        self.processes = processes

    def initialize_parameters(self, client_manager):
        while not client_manager.wait_for(len(self.processes), timeout=1):
            if any(process.poll() is not None for process in self.processes):
                sys.exit("A client stopped before it could join")
        return super().initialize_parameters(client_manager)

    def aggregate_fit(self, server_round, results, failures):
        if failures:
            print(f"Round {server_round}: lost {len(failures)}, going on with {len(results)}")
        return super().aggregate_fit(server_round, results, failures)


def read_images(folder, part):
    images, labels = (
        np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)
        for name, header in (
            (f"{part}-images-idx3-ubyte.gz", 16),
            (f"{part}-labels-idx1-ubyte.gz", 8),
        )
    )
    return images.reshape(-1, 1, 28, 28), labels


def share_out(folder, scratch):
    """A file of images for each device."""
    images, labels = read_images(folder, "train")
    for number, classes in enumerate(CLASSES, 1):
        own = np.concatenate([np.flatnonzero(labels == c)[:IMAGES_PER_CLASS] for c in classes])
        np.savez(scratch / f"client{number}.npz", x=images[own] / np.float32(255), y=labels[own])
        yield scratch / f"client{number}.npz"


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def serve(options, shares, merged, test):
    def score(number, arrays, _):
        load_parameters(merged, arrays)
        found = merged.evaluate(test)
        print(f"Round {number}: accuracy {found.accuracy:.1%}", flush=True)
        return found.loss, {"accuracy": found.accuracy}

    address, clients = free_address(), []
    strategy = Averaging(
        clients,
        initial_parameters=parameters_of(merged),
        min_fit_clients=1,
        min_available_clients=1,
        fraction_evaluate=0,
        evaluate_fn=score,
        on_fit_config_fn=lambda number: {"round": number, "lost round": options.lose_client},
    )
    try:
        for share in shares:
            lost = options.lose_client if share == shares[-1] else 0
            flags = {"client": share, "address": address, "memory": options.memory}
            arguments = [f"--{name}={value}" for name, value in flags.items()]
            clients.append(
                subprocess.Popen([sys.executable, __file__, *arguments, f"--lose-client={lost}"])
            )
        config = ServerConfig(options.rounds, round_timeout=PATIENCE)
        start_server(server_address=address, config=config, strategy=strategy)
        for process in clients:
            process.wait(PATIENCE)
    finally:
        for process in clients:
            process.kill()


def fleet(options):
    if not (options.data / "train-images-idx3-ubyte.gz").exists():
        sys.exit(
            f"{options.data} lacks Fashion-MNIST: apt install dataset-fashion-mnist, or --data"
        )
    images, labels = read_images(options.data, "t10k")
    test = images[:TEST_IMAGES] / np.float32(255), labels[:TEST_IMAGES]
    with tempfile.TemporaryDirectory() as scratch, make_trainer() as merged:
        shares = list(share_out(options.data, Path(scratch)))
        serve(options, shares, merged, test)
        merged.export(options.output)
        for share in shares:
            with make_trainer() as alone:
                alone.fit(share, options.rounds)
                print(f"{share.stem} alone: accuracy {alone.evaluate(test).accuracy:.1%}")
    (scores,) = shohin.load(options.output).run(test[0]).values()
    print(f"{options.output}: accuracy {np.mean(scores.argmax(1) == test[1]):.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-o", "--output", type=Path, default=Path("merged.onnx"))
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--memory", default="160MiB", help="each client's budget")
    parser.add_argument(
        "--lose-client", type=int, default=0, metavar="ROUND", help="kill one during this round"
    )
    parser.add_argument("--client", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--address", help=argparse.SUPPRESS)
    options = parser.parse_args()
    (client if options.client else fleet)(options)


if __name__ == "__main__":
    main()
