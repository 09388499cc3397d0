"""The Flower app: what runs on each device, and on the server."""

from importlib.resources import files

from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

import shohin
from shohin.flower import TrainerClient, arrays_of, client_app, load_parameters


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


def make_client(context):
    return TrainerClient(make_trainer(context.run_config["memory"]), context.node_config["data"])


client = client_app(make_client)
server = ServerApp()


@server.main()
def main(grid, context):
    settings, merged = context.run_config, make_trainer()
    nodes = {"min_train_nodes": settings["nodes"], "min_available_nodes": settings["nodes"]}
    result = FedAvg(fraction_evaluate=0, **nodes).start(grid, arrays_of(merged), settings["rounds"])
    load_parameters(merged, result.arrays)
    merged.export(settings["output"])
