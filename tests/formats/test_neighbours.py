"""The files that a model names must lie in its folder, or in the hub's cache that holds it."""

from itertools import pairwise

import pytest

from shohin.errors import ModelError
from shohin.formats.files import map_file

SNAPSHOT = "hub/models--someone--net/snapshots/5a5a"
OWN, SHARED = "hub/models--someone--net/blobs", "hub/blobs"


def chain(root, *places):
    """Each place links to the next, and the last is a file."""
    paths = [root / each for each in places]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    paths[-1].write_bytes(b"contents")
    for path, target in pairwise(paths):
        path.symlink_to(target)
    return paths[0]


@pytest.mark.parametrize("folder", [SNAPSHOT, f"{SNAPSHOT}/onnx", "project"])
@pytest.mark.parametrize("model", [[f"{OWN}/11"], [f"{OWN}/11", f"{SHARED}/ab/ab11"]])
@pytest.mark.parametrize("data", [[f"{OWN}/22"], [f"{OWN}/22", f"{SHARED}/cd/cd22"]])
def test_links_within_a_hub_s_cache(tmp_path, folder, model, data):
    path = chain(tmp_path, f"{folder}/model.onnx", *model)
    chain(tmp_path, f"{folder}/model.data", *data)
    assert map_file(path).neighbour("model.data").read_bytes() == b"contents"


@pytest.mark.parametrize(
    ("folder", "data"),
    [
        (SNAPSHOT, ["secret"]),
        (SNAPSHOT, ["hub/token"]),
        (SNAPSHOT, [f"{OWN}/22", "secret"]),
        (SNAPSHOT, [f"{OWN}/22", f"{SHARED}/cd/cd22", "secret"]),
        (SNAPSHOT, ["hub/models--another--net/blobs/22"]),
        ("hub/project", [f"{SHARED}/cd/cd22"]),
        ("hub/project/snapshots/5a5a", [f"{SHARED}/cd/cd22"]),
    ],
)
def test_other_links_are_refused(tmp_path, folder, data):
    path = chain(tmp_path, f"{folder}/model.onnx")
    chain(tmp_path, f"{folder}/model.data", *data)
    with pytest.raises(ModelError, match="a link out of the model's folder"):
        map_file(path).neighbour("model.data")
