"""The sections that are layers: their types, their connections and their order."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shohin.errors import ModelError, UnsupportedError
from shohin.formats.nntrainer.backbones import Opaque
from shohin.formats.nntrainer.document import RESERVED, Section, shown, suggestion
from shohin.formats.nntrainer.registry import COMMON_KEYS, LAYER_TYPES, SAVED_KEYS, LayerType

_NAME = re.compile(r"[a-z0-9][a-z0-9_./-]*")
_CONNECTION = re.compile(r"([^()\s]+)\s*(?:\(\s*([0-9]{1,9})\s*\))?")
_RENAMED = {
    "output": "multiout",
    "inputlayer": "input",
    "fullyconnectedlayer": "fully_connected",
    "outputlayer": "fully_connected",
    "batchnormalizationlayer": "batch_normalization",
}
_UNSUPPORTED = (
    *("add", "subtract", "multiply", "divide", "pow", "sqrt", "sin", "cos", "tan", "negative"),
    *("matmul", "cast", "gather", "slice", "permute", "weight", "conv2dtranspose", "upsample2d"),
    *("channel_shuffle", "reduce_mean", "reduce_sum", "rnncell", "grucell", "lstmcell"),
    *("zoneout_lstmcell", "attention", "mol_attention", "multi_head_attention", "time_dist"),
    *("positional_encoding", "centroid_knn", "preprocess_flip", "preprocess_translate"),
    "preprocess_l2norm",
)


@dataclass(frozen=True)
class Node:
    keys: Section
    kind: str
    type: LayerType
    sources: tuple[tuple[str, int], ...]  # Layers and their outputs; none for a model input.
    owner: str  # The layer whose weights it uses.


def _check_names(sections: Sequence[Section]) -> None:
    seen: dict[str, Section] = {}
    for section in sections:
        if not _NAME.fullmatch(section.name):
            raise ModelError(
                f"{section.place()}: {shown(section.title)} is not a name: expected a letter or a "
                "digit, and then those and - _ . /"
            )
        if seen.setdefault(section.name, section) is not section:
            first = seen[section.name].place()
            raise ModelError(f"{section.place()}: [{section.title}] is already on {first}")


def _check_heading(section: Section, reserved: Sequence[str] = RESERVED) -> None:
    if advice := suggestion(section.name, reserved):
        raise ModelError(f"{section.place()}: [{section.title}] is not a layer{advice}")


def _check_types(sections: Sequence[Section]) -> None:
    """Refuse unknown layer types, naming all of them in one message."""
    missing: dict[str, str] = {}
    for section in sections:
        kind = section.text("type", "").lower()
        if kind in LAYER_TYPES or kind in missing:
            continue
        _check_heading(section)
        described = f"{shown(section.text('type'))} on {section.place('type')}"
        if kind in _UNSUPPORTED:
            missing[kind] = f"{described} is not supported"
        elif kind in _RENAMED:
            missing[kind] = f"{described} is outdated: NNTrainer now has {_RENAMED[kind]!r}"
        else:
            advice = suggestion(kind, LAYER_TYPES) or ", and custom layers cannot be loaded"
            missing[kind] = f"{described} is not one of NNTrainer's{advice}"
    if missing:
        error = UnsupportedError if set(missing) <= set(_UNSUPPORTED) else ModelError
        raise error("; ".join(f"layer type {problem}" for problem in missing.values()))


def _check_saved_keys(section: Section) -> None:
    if section.text("name", section.name).lower() != section.name:
        raise section.wrong("name", f"{section.title!r}, since a layer is named by its heading")
    section.only("weight_dtype", "FP32", "none")
    section.only("skip_prefill", "false")
    # Every engine computes the same function, and `packed` only matters between two precisions.
    section.choice("engine", ("cpu", "gpu", "qnn"), "cpu")
    section.flag("packed")
    section.flag("print")
    section.number("loss_scale", 1.0)


def listed_first(model: Section, key: str, names: Sequence[str], what: str) -> list[str]:
    """These layers' names, starting with those that [Model] lists under this key, in its order."""
    listed = [item.lower().removesuffix("(0)") for item in model.items(key)] if key in model else []
    if not set(listed) <= set(names) or len(set(listed)) < len(listed):
        raise model.wrong(key, f"names of the model's {what}: {', '.join(names)}")
    return list(dict.fromkeys([*listed, *names]))


def _named(section: Section, key: str, name: str, known: Mapping[str, Section]) -> str:
    if name.lower() not in known:
        raise ModelError(
            f"{section.place(key)}: {key} names {shown(name)}, which is not a layer"
            + suggestion(name.lower(), known)
        )
    return name.lower()


def _sources(
    section: Section, previous: Section | None, known: Mapping[str, Section]
) -> tuple[tuple[str, int], ...]:
    if "input_layers" not in section:
        if "input_shape" in section:
            return ()
        if previous is None:
            raise ModelError(f"{section.place()}: the first layer needs the key 'input_shape'")
        return ((previous.name, 0),)
    sources = []
    for item in section.items("input_layers"):
        if not (match := _CONNECTION.fullmatch(item)):
            raise section.wrong("input_layers", "names with commas between, such as a, b(1)")
        sources.append((_named(section, "input_layers", match[1], known), int(match[2] or 0)))
    return tuple(sources)


def _owners(known: Mapping[str, Section]) -> dict[str, str]:
    """For each layer, the one at the end of its chain of `shared_from`."""
    owners = {name: name for name, section in known.items() if "shared_from" not in section}
    for name in known:
        chain = set()
        while name not in owners:
            section = known[name]
            if name in chain:
                raise ModelError(f"{section.place()}: shared_from goes round in a cycle")
            chain.add(name)
            name = _named(section, "shared_from", section.text("shared_from"), known)
        owners.update(dict.fromkeys(chain, owners[name]))
    return owners


def read_nodes(sections: Sequence[Section], opaque: Mapping[str, Opaque]) -> dict[str, Node]:
    """By name, in the file's order."""
    known = {each.name: each for each in sections if each.name not in RESERVED}
    if all(each.name != "model" for each in sections):
        for section in known.values():
            _check_heading(section, ["model"])
        raise ModelError("there is no [Model] section, so this is not an NNTrainer model")
    if not known:
        raise ModelError("the model has no layers: the file may be cut short")
    _check_names(sections)
    _check_types([each for name, each in known.items() if name not in opaque])
    owners = _owners(known)
    nodes: dict[str, Node] = {}
    previous = None
    for name, section in known.items():
        if name in opaque:
            keys = ("backbone", *(key for key in COMMON_KEYS if key != "type"))
            kind, its_type = "backbone", LayerType(opaque[name], keys, several_inputs=True)
        else:
            kind = section.text("type").lower()
            its_type = LAYER_TYPES[kind]
        section.allow(its_type.keys, SAVED_KEYS)
        _check_saved_keys(section)
        sources = _sources(section, previous, known)
        nodes[name] = Node(section, kind, its_type, sources, owners[name])
        previous = section
    return nodes


def users_of(nodes: Mapping[str, Node]) -> dict[str, list[str]]:
    users: dict[str, list[str]] = {name: [] for name in nodes}
    for name, node in nodes.items():
        for source, _ in node.sources:
            users[source].append(name)
    return users


def in_order(nodes: Mapping[str, Node], users: Mapping[str, list[str]]) -> list[Node]:
    """NNTrainer's order, which the .bin follows: a depth-first walk's finishing order, reversed."""
    finished: dict[str, bool] = {}
    order = []
    for start in (name for name in nodes if name not in finished):
        finished[start], path = False, [(start, iter(users[start]))]
        while path:
            name, remaining = path[-1]
            user = next(remaining, None)
            if user is None:
                finished[name] = True
                order.append(nodes[path.pop()[0]])
            elif user not in finished:
                finished[user] = False
                path.append((user, iter(users[user])))
            elif not finished[user]:
                place = nodes[user].keys.place("input_layers")
                raise ModelError(f"{place}: the layers form a cycle through {user!r}")
    return order[::-1]
