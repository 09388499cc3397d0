"""`ai.onnx.ml` against ONNX Runtime. compare_classical_models.py tries real exporters' files."""

import itertools

import numpy as np
import onnx.reference
import pytest
from onnx import helper, numpy_helper

import shohin
from shohin.errors import InputError, ShohinError
from tests.formats.onnx.building import (
    assert_agrees,
    floats,
    integers,
    reference,
    run,
    serialised,
    source_of,
)
from tests.support import assert_close, source_meaning

MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
EDGES = np.array([-np.inf, -1, -0.0, 0, 1e-45, 0.1, 1, np.inf, np.nan], np.float32)
WORDS = np.array([["a", "é"], ["unseen", "c"]], object)


def layer(operator, x, outputs=("f4",), version=3, **attributes):
    kinds = [helper.np_dtype_to_tensor_dtype(np.dtype(each)) for each in (x.dtype, *outputs)]
    names = ["x", *(f"y{number}" for number in range(len(outputs)))]
    given, *results = map(helper.make_tensor_value_info, names, kinds, itertools.repeat(None))
    attributes = {
        name: numpy_helper.from_array(each) if isinstance(each, np.ndarray) else each
        for name, each in attributes.items()
    }
    node = helper.make_node(operator, ["x"], names[1:], domain="ai.onnx.ml", **attributes)
    imports = [helper.make_opsetid("ai.onnx.ml", version)]
    graph = helper.make_graph([node], operator, [given], results)
    return helper.make_model(graph, ir_version=10, opset_imports=imports), [x]


def numbers(count):
    return floats(count).tolist()


def forest(seed, role, targets, weights=lambda random: random.normal(), trees=7, depth=3):
    """The attributes of random trees with every kind of test."""
    random, nodes, votes = np.random.default_rng(seed), [], []

    def grow(tree, level):
        own = sum(row[0] == tree for row in nodes)
        nodes.append(row := [tree, own, "LEAF", 0, 0.0, 0, 0, 0])
        if level == depth or random.random() < 0.15:
            votes.extend([tree, own, each, float(weights(random))] for each in targets(tree))
        else:
            row[2:4] = f"BRANCH_{random.choice(MODES)}", int(random.integers(4))
            row[4:6] = float(random.choice(EDGES[:-1])), int(random.integers(2))
            row[6:] = grow(tree, level + 1), grow(tree, level + 1)
        return own

    for tree in range(trees):
        grow(tree, 0)
    names = "treeids nodeids modes featureids values missing_value_tracks_true"
    names = [f"nodes_{each}" for each in [*names.split(), "truenodeids", "falsenodeids"]]
    names += [f"{role}_{each}" for each in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*votes, strict=True)]
    return dict(zip(names, columns, strict=True))


def samples(dtype=np.float32):
    return EDGES[integers(0, len(EDGES), 200, 4)].astype(dtype)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_every_comparison_at_its_threshold_and_with_nan(aggregate, dtype):
    trees = forest(len(aggregate), "target", lambda tree: [tree % 2, 2], trees=30)
    settings = {"n_targets": 3, "aggregate_function": aggregate, "base_values": numbers(3)}
    assert_agrees(*layer("TreeEnsembleRegressor", samples(dtype), **trees, **settings))


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"])
@pytest.mark.parametrize("count", [1, 3])
def test_transforms_of_a_regressor(transform, count):
    trees = forest(0, "target", lambda tree: [tree % min(count, 2)], lambda r: r.uniform(0, 0.14))
    model, inputs = layer(
        "TreeEnsembleRegressor", samples(), **trees, n_targets=count, post_transform=transform
    )
    assert_agrees(model, inputs, 1e-3 if transform == "PROBIT" else 1e-5)


@pytest.mark.parametrize(
    ("classes", "bases", "positive", "transform"),
    [
        *((2, bases, False, each) for bases in (0, 1) for each in ("NONE", "LOGISTIC")),
        *((2, bases, True, "NONE") for bases in (0, 1)),
        (3, 0, True, "NONE"),
        (3, 3, False, "SOFTMAX"),
    ],
)
def test_tree_classifiers(classes, bases, positive, transform):
    voted = [0] if classes == 2 else range(classes)
    weights = (lambda r: r.uniform(0, 0.14)) if positive else (lambda r: r.normal())
    settings = forest(1, "class", lambda tree: voted, weights)
    settings |= {"base_values": [-0.1, 0.2, 0.05][:bases]} if bases else {}
    settings |= {"classlabels_strings": ["x", "é", "z"][:classes], "post_transform": transform}
    assert_agrees(*layer("TreeEnsembleClassifier", samples(), ("O", "f4"), **settings))


@pytest.mark.parametrize("classes", [1, 3, 19])
def test_one_program_takes_any_number_of_rows_on_any_threads(classes):
    trees = forest(2, "target", lambda tree: range(classes), trees=21)
    model, _ = layer("TreeEnsembleRegressor", samples(), **trees, n_targets=classes)
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", 1, ["rows", 4]))
    loaded = shohin.load(serialised(model), threads=2)
    for x in (np.tile(samples(), (3, 1))[:rows] for rows in (5, 1, 600)):
        (expected,) = reference(model, [x])
        assert_close(loaded.run(x)["y0"], expected, 1e-6)
        assert_close(source_meaning(source_of(model), x)[0], expected, 1e-6)


def test_a_deep_tree():
    count = 50  # Node n asks whether the feature is n, and leaf 100 + n gives n.
    model, inputs = layer(
        "TreeEnsembleRegressor",
        np.arange(60, dtype=np.float32).reshape(-1, 1),
        n_targets=1,
        nodes_treeids=[0] * (2 * count + 1),
        nodes_nodeids=[*range(count + 1), *range(100, 100 + count)],
        nodes_modes=["BRANCH_EQ"] * count + ["LEAF"] * (count + 1),
        nodes_featureids=[0] * (2 * count + 1),
        nodes_values=[float(n) for n in range(2 * count + 1)],
        nodes_truenodeids=[*range(100, 100 + count), *[0] * (count + 1)],
        nodes_falsenodeids=[*range(1, count + 1), *[0] * (count + 1)],
        target_treeids=[0] * count,
        target_nodeids=range(100, 100 + count),
        target_ids=[0] * count,
        target_weights=[float(n) for n in range(count)],
    )
    assert run(model, inputs)[0].ravel().tolist() == [*range(count), *[0] * 10]


@pytest.mark.parametrize(
    ("name", "number", "message"),
    [
        ("nodes_truenodeids", 0, "cycle"),
        ("nodes_truenodeids", 99, "does not exist"),
        ("nodes_featureids", 4, "reads feature 4, but there are only 4"),
        ("target_ids", 1, "target that does not exist"),
    ],
)
def test_broken_trees_are_refused(name, number, message):
    trees = forest(0, "target", lambda tree: [0])
    trees[name] = [number, *trees[name][1:]]
    with pytest.raises(ShohinError, match=message):
        run(*layer("TreeEnsembleRegressor", samples(), **trees, n_targets=1))


def support_vectors(classes, **more):
    pairs, counts = classes * (classes - 1) // 2, [2, 3, 1, 2][:classes]
    return {
        "classlabels_ints": [7, 3, 5, 4][:classes],
        "coefficients": numbers((classes - 1) * sum(counts)),
        "kernel_params": [0.3, 0.5, 3.0],
        "rho": numbers(pairs),
        "support_vectors": numbers(sum(counts) * 4),
        "vectors_per_class": counts,
        **more,
    }


ROWS, LABELLED = floats(20, 4), ("i8", "f4")
MANY = [float(n) for n in range(-20, 20)]
CASES = [
    layer("Scaler", integers(0, 9, 3, 4), offset=numbers(4), scale=numbers(4)),
    layer("Scaler", ROWS, offset=[1.0], scale=[2.0]),
    *(layer("Normalizer", ROWS * (ROWS[:, :1] > 0), norm=each) for each in ("MAX", "L1", "L2")),
    layer("Imputer", samples(), imputed_value_floats=numbers(4), replaced_value_float=np.nan),
    layer(
        "Imputer", integers(0, 3, 5, 4), ["i8"], imputed_value_int64s=[9], replaced_value_int64=2
    ),
    layer("FeatureVectorizer", ROWS, inputdimensions=[6]),
    layer("OneHotEncoder", integers(0, 5, 6, 2), cats_int64s=[3, 1, 0]),
    layer("OneHotEncoder", WORDS, cats_strings=["c", "é"]),
    layer("CategoryMapper", WORDS, ["i8"], cats_strings=["c", "a"], cats_int64s=[5, 6]),
    layer("CategoryMapper", integers(4, 8, 9), ["O"], cats_strings=["c", "a"], cats_int64s=[5, 6]),
    layer(
        "LabelEncoder", integers(0, 3, 9), ["O"], 1, classes_strings=["c", "a"], default_string="?"
    ),
    layer("LabelEncoder", WORDS, ["O"], keys_strings=["a", "c"], values_strings=["c", "d"]),
    layer(
        "LabelEncoder", samples(), version=4, keys_floats=[np.nan, *MANY], values_floats=numbers(41)
    ),
    layer("LinearRegressor", ROWS, coefficients=numbers(8), intercepts=numbers(2), targets=2),
    *(
        layer(
            "LinearClassifier",
            ROWS,
            LABELLED,
            coefficients=numbers(4 * count),
            intercepts=numbers(count),
            classlabels_ints=[7, 3, 5][: max(count, 2)],
            post_transform=transform,
        )
        for count, transform in [
            (1, "NONE"),
            (1, "LOGISTIC"),
            (1, "SOFTMAX"),
            (2, "LOGISTIC"),
            (3, "SOFTMAX"),
        ]
    ),
    layer("SVMRegressor", ROWS, coefficients=numbers(4), rho=[0.5], kernel_params=[0.0] * 3),
    layer("SVMClassifier", ROWS, LABELLED, **support_vectors(2, kernel_type="POLY")),
    layer("SVMClassifier", ROWS, LABELLED, **support_vectors(2, post_transform="LOGISTIC")),
    layer("SVMClassifier", ROWS, LABELLED, **support_vectors(4, kernel_type="SIGMOID")),
    layer(
        "SVMClassifier",
        ROWS,
        LABELLED,
        **support_vectors(4, kernel_type="RBF", prob_a=numbers(6), prob_b=numbers(6)),
    ),
]


@pytest.mark.parametrize(("model", "inputs"), CASES, ids=[m.graph.name for m, _ in CASES])
def test_features_and_linear_models(model, inputs):
    assert_agrees(model, inputs)


def test_an_unknown_category_fails_where_the_model_asks_for_that():
    model, _ = layer("OneHotEncoder", WORDS, cats_strings=["a", "c"], zeros=0)
    assert_agrees(model, [np.array(["c", "a"], object)])
    with pytest.raises(InputError, match="OneHotEncoder"):
        run(model, [WORDS])


def test_the_newest_ensemble_with_sets_of_members():
    model, inputs = layer(
        "TreeEnsemble",
        samples(),
        version=5,
        n_targets=2,
        tree_roots=[0, 2],
        nodes_modes=np.array([6, 1, 6], np.uint8),
        nodes_featureids=[0, 1, 2],
        nodes_splits=np.array([0, 0.1, 0], np.float32),
        nodes_missing_value_tracks_true=[1, 0, 0],
        nodes_truenodeids=[1, 0, 3],
        nodes_trueleafs=[0, 1, 1],
        nodes_falsenodeids=[2, 1, 4],
        nodes_falseleafs=[1, 1, 1],
        membership_values=np.array([0.1, -1, 1e-45, np.nan, 0.1, -1, np.nan], np.float32),
        leaf_targetids=[0, 1, 0, 1, 1],
        leaf_weights=floats(5),
    )
    (expected,) = onnx.reference.ReferenceEvaluator(model).run(None, {"x": inputs[0]})
    np.testing.assert_allclose(run(model, inputs)[0], expected, atol=1e-6)
