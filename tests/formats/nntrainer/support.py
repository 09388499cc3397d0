"""Writing small INI models."""

import numpy as np

from shohin.formats.detect import read_model
from shohin.formats.files import map_file


def ini(**sections):
    """Each section is its settings, with | between them."""
    return "".join(
        f"[{name}]\n" + "".join(f"{line.strip()}\n" for line in lines.split("|"))
        for name, lines in ({"Model": ""} | sections).items()
    )


def saved(folder, weights=None, file="net.ini", **sections):
    if weights is not None:
        sections["Model"] = sections.get("Model", "") + "| save_path = weights.bin"
        flat = [np.asarray(each, "<f4").tobytes() for each in weights]
        (folder / "weights.bin").write_bytes(b"".join(flat))
    (folder / file).write_text(ini(**sections))
    return folder / file


def read(path):
    return read_model(map_file(path))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def only(outputs):
    (array,) = outputs.values()
    return array
