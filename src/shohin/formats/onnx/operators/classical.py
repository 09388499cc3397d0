"""The `ai.onnx.ml` domain, apart from trees: features, linear models and support vector machines.

Where the standard is vague, as it is about classifiers of two classes, these follow ONNX Runtime.
Strings have become numbers before an operator sees them: `containers` says how.
"""

from __future__ import annotations

import itertools
from typing import Literal

import numpy as np

from shohin import ops
from shohin.errors import ModelError
from shohin.formats.onnx.lowering import Context
from shohin.formats.onnx.registry import String, Strings, operator
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, FLOAT64, INT64, is_float
from shohin.ir.shapes import require
from shohin.ops.searching import search_sorted
from shohin.specs import Array

Floats = list[float] | None
Integers = list[int] | None
Transform = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
Kernel = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]

_MOST_COMPARED_KEYS = 16  # Beyond these, a binary search takes fewer steps.


def _floats(numbers: Floats) -> Value:
    return ops.constant(numbers or [], FLOAT32)


def as_rows(x: Value) -> Value:
    """One sample may come without its batch axis."""
    require(x.rank in (1, 2), f"expected rows of features, found {x.type}")
    return ops.with_rank(x, 2)


def one_of(**attributes: list[int] | list[float] | Array | None) -> Array:
    """The contents of whichever of these attributes the node has."""
    given = [name for name, each in attributes.items() if each is not None and len(each)]
    if len(given) != 1:
        raise ModelError(f"it needs exactly one of the attributes {', '.join(attributes)}")
    contents = attributes[given[0]]
    array = np.asarray(contents)
    return array.astype(np.float32) if array.dtype == FLOAT64 and array is not contents else array


def _probit(p: Value) -> Value:
    """The normal distribution's quantile, by Winitzki's approximation as in ONNX Runtime."""
    x = p * 2 - 1
    logarithm = ops.log((1 - x) * (1 + x))
    centre = logarithm * 0.5 + 2 / (3.14159 * 0.147)
    return ops.sign(x) * ops.sqrt(ops.sqrt(centre * centre - logarithm / 0.147) - centre) * 2**0.5


def transformed(scores: Value, transform: str) -> Value:
    match transform:
        case "LOGISTIC":
            return ops.sigmoid(scores)
        case "SOFTMAX":
            return ops.softmax(scores, 1)
        case "SOFTMAX_ZERO":
            shifted = ops.exp(scores - ops.reduce_max(scores, 1, keep=True))
            powers = ops.where(ops.absolute(scores) > 1e-7, shifted, scores * shifted)
            return powers / ops.reduce_sum(powers, 1, keep=True)
        case "PROBIT":
            return _probit(scores)
    return scores


def chosen(labels: Array, classes: Value) -> Value:
    """Each sample's label, given the position of its class."""
    return ops.gather(
        ops.constant(labels), ops.reshape(ops.cast(classes, INT64), [-1]), check=False
    )


@operator("ai.onnx.ml.Scaler")
def scaler(x: Value, *, offset: list[float], scale: list[float]) -> Value:
    wide = x if x.dtype == FLOAT64 else ops.cast(x, FLOAT32)
    shift, factor = (ops.cast(_floats(each), wide.dtype) for each in (offset, scale))
    return ops.cast((wide - shift) * factor, FLOAT32)


@operator("ai.onnx.ml.Normalizer")
def normalizer(x: Value, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Value:
    x = ops.cast(x, FLOAT32)
    if norm == "MAX":
        size = ops.reduce_max(x, -1, keep=True)
    elif norm == "L1":
        size = ops.reduce_sum(ops.absolute(x), -1, keep=True)
    else:
        size = ops.sqrt(ops.reduce_sum(x * x, -1, keep=True))
    return x / ops.where(ops.equal(size, 0), 1, size)


@operator("ai.onnx.ml.Binarizer")
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return ops.cast((x if is_float(x.dtype) else ops.cast(x, FLOAT64)) > threshold, x.dtype)


@operator("ai.onnx.ml.Imputer")
def imputer(
    x: Value,
    *,
    imputed_value_floats: Floats = None,
    imputed_value_int64s: Integers = None,
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    fills = one_of(
        imputed_value_floats=imputed_value_floats, imputed_value_int64s=imputed_value_int64s
    )
    replaced = replaced_value_float if is_float(x.dtype) else replaced_value_int64
    missing = ops.is_nan(x) if np.isnan(replaced) else ops.equal(x, replaced)
    return ops.where(missing, ops.constant(fills, x.dtype), x)


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def extract_features(x: Value, indices: Value) -> Value:
    return ops.gather(ops.with_rank(x, max(x.rank, 2)), ops.reshape(indices, [indices.size]), -1)


@operator("ai.onnx.ml.FeatureVectorizer")
def join_features(*parts: Value, inputdimensions: list[int]) -> Value:
    """Each part is cut, or padded with zeros, to its width."""
    columns = []
    for part, width in zip(parts, inputdimensions, strict=True):
        rows = ops.reshape(ops.cast(part, FLOAT32), (part.shape[0] if part.rank > 1 else 1, -1))
        columns.append(ops.pad_constant(rows, [(0, 0), (0, width - rows.shape[1])]))
    return ops.concat(columns, 1)


@operator("ai.onnx.ml.OneHotEncoder")
def one_hot(
    x: Value, *, cats_int64s: Integers = None, cats_strings: Strings = None, zeros: int = 1
) -> Value:
    categories = ops.constant(one_of(cats_int64s=cats_int64s, cats_strings=cats_strings))
    hot = ops.cast(ops.equal(ops.expand_axis(ops.cast(x, INT64), -1), categories), FLOAT32)
    if zeros:
        return hot
    # An unknown category must fail the call, and an index out of range is what can do that.
    unknown = ops.equal(ops.reduce_max(hot, -1, keep=True), 0)
    return hot + ops.cast(ops.check_index(ops.cast(unknown, INT64), 1), FLOAT32)


def looked_up(x: Value, keys: Array, values: Array, default: Array | float) -> Value:
    """The value for each element's key. NaN finds NaN, and the last of two equal keys wins."""
    require(len(keys) == len(values), f"it has {len(keys)} keys but {len(values)} values")
    require(keys.dtype == x.dtype, f"its keys are {keys.dtype}, but its input is {x.dtype}")
    found = ops.broadcast(ops.constant(np.reshape(default, ()), values.dtype), x.shape)
    keys, last = np.unique(keys[::-1], return_index=True)
    values = values[::-1][last]
    if np.isnan(keys[-1]):
        found = ops.where(ops.is_nan(x), ops.constant(values[-1]), found)
        keys, values = keys[:-1], values[:-1]
    if len(keys) <= _MOST_COMPARED_KEYS:
        for key, value in zip(keys, values, strict=True):
            found = ops.where(ops.equal(x, ops.constant(key)), ops.constant(value), found)
        return found
    table = ops.constant(keys)
    place = search_sorted(table, x)
    matches = ops.equal(ops.gather(table, place, check=False), x)
    return ops.where(matches, ops.gather(ops.constant(values), place, check=False), found)


@operator("ai.onnx.ml.CategoryMapper")
def map_categories(
    x: Value,
    *,
    cats_int64s: list[int],
    cats_strings: Strings = None,
    default_int64: int = -1,
    default_string: String = 0,
    context: Context,
) -> Value:
    numbers, strings = np.array(cats_int64s, np.int64), one_of(cats_strings=cats_strings)
    if context.node.reads_strings:
        return looked_up(x, strings, numbers, default_int64)
    return looked_up(x, numbers, strings, default_string)


@operator("ai.onnx.ml.LabelEncoder")
def encode_labels(
    x: Value,
    *,
    classes_strings: Strings = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: String = 0,
    default_tensor: Array | None = None,
    keys_floats: Floats = None,
    keys_int64s: Integers = None,
    keys_strings: Strings = None,
    keys_tensor: Array | None = None,
    values_floats: Floats = None,
    values_int64s: Integers = None,
    values_strings: Strings = None,
    values_tensor: Array | None = None,
    context: Context,
) -> Value:
    if classes_strings:  # The first version maps between strings and their positions.
        return map_categories(
            x,
            cats_int64s=list(range(len(classes_strings))),
            cats_strings=classes_strings,
            default_int64=default_int64,
            default_string=default_string,
            context=context,
        )
    keys = one_of(
        keys_floats=keys_floats,
        keys_int64s=keys_int64s,
        keys_strings=keys_strings,
        keys_tensor=keys_tensor,
    )
    values = one_of(
        values_floats=values_floats,
        values_int64s=values_int64s,
        values_strings=values_strings,
        values_tensor=values_tensor,
    )
    if default_tensor is not None:
        return looked_up(x, keys, values, default_tensor)
    if context.node.string_attributes & {"values_strings", "values_tensor"}:
        return looked_up(x, keys, values, default_string)
    return looked_up(x, keys, values, default_float if is_float(values.dtype) else default_int64)


@operator("ai.onnx.ml.ZipMap")
def zip_map(
    scores: Value, *, classlabels_int64s: Integers = None, classlabels_strings: Strings = None
) -> Value:
    """The rows become dictionaries as they leave the model."""
    labels = one_of(classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings)
    rows = as_rows(scores)
    require(rows.shape[1] == len(labels), f"it has {len(labels)} labels for {scores.type}")
    return rows


@operator("ai.onnx.ml.DictVectorizer")
def vectorize(
    row: Value, *, int64_vocabulary: Integers = None, string_vocabulary: Strings = None
) -> Value:
    """The dictionary became a row as it entered the model."""
    return row


def _linear(x: Value, coefficients: Floats, intercepts: Floats, count: int) -> Value:
    rows = as_rows(ops.cast(x, FLOAT32))
    weights = ops.reshape(_floats(coefficients), (count, -1))
    scores = ops.matmul(rows, ops.transpose(weights, (1, 0)))
    return scores + _floats(intercepts) if intercepts else scores


@operator("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Value,
    *,
    coefficients: list[float],
    intercepts: Floats = None,
    post_transform: Transform = "NONE",
    targets: int = 1,
) -> Value:
    return transformed(_linear(x, coefficients, intercepts, targets), post_transform)


@operator("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    x: Value,
    *,
    coefficients: list[float],
    classlabels_ints: Integers = None,
    classlabels_strings: Strings = None,
    intercepts: Floats = None,
    multi_class: int = 0,
    post_transform: Transform = "NONE",
) -> tuple[Value, Value]:
    """`multi_class` only records how the model was trained."""
    labels = one_of(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    count = len(intercepts) if intercepts else len(coefficients) // x.shape[-1]
    require(len(labels) == max(count, 2), f"it has {len(labels)} labels for {count} scores")
    scores = _linear(x, coefficients, intercepts, count)
    if count == 1:
        second = ops.sigmoid(scores) if post_transform == "LOGISTIC" else scores
        return chosen(labels, scores > 0), ops.concat([1 - second, second], 1)
    best = ops.arg_extreme("maximum", scores, 1)
    return chosen(labels, best), transformed(scores, post_transform)


def _squared_distances(rows: Value, others: Value) -> Value:
    """From the differences, since expanding the square loses the small distances that matter."""
    differences = ops.expand_axis(rows, 1) - others
    return ops.reduce_sum(differences * differences, 2)


@operator("com.microsoft.CDist")
def distances(
    a: Value, b: Value, *, metric: Literal["sqeuclidean", "euclidean"] = "sqeuclidean"
) -> Value:
    squares = _squared_distances(as_rows(a), as_rows(b))
    return ops.sqrt(squares) if metric == "euclidean" else squares


def _similarities(x: Value, vectors: Floats, count: int, kind: Kernel, settings: Floats) -> Value:
    gamma, offset, degree = settings or (0.0, 0.0, 0.0)
    if kind == "RBF":
        table = ops.reshape(_floats(vectors), (count, -1))
        return ops.exp(_squared_distances(as_rows(ops.cast(x, FLOAT32)), table) * -gamma)
    products = _linear(x, vectors, None, count)
    if kind == "POLY":
        return ops.power(products * gamma + offset, degree)
    return ops.tanh(products * gamma + offset) if kind == "SIGMOID" else products


@operator("ai.onnx.ml.SVMRegressor")
def support_vector_regressor(
    x: Value,
    *,
    coefficients: list[float],
    rho: list[float],
    kernel_params: Floats = None,
    kernel_type: Kernel = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: Literal["NONE"] = "NONE",
    support_vectors: Floats = None,
) -> Value:
    if n_supports:
        x = _similarities(x, support_vectors, n_supports, kernel_type, kernel_params)
    y = _linear(x, coefficients, rho[:1], 1)
    return ops.cast(y > 0, FLOAT32) * 2 - 1 if one_class else y


def _coupled(wins: Value, firsts: Array, seconds: Array) -> Value:
    """Class probabilities, from the chance that the first class of each pair beats the second.

    This is Wu, Lin and Weng's iteration. It stops as early as LIBSVM's, which the results show.
    """
    count = firsts.shape[1]
    first, second = ops.constant(firsts, FLOAT32), ops.constant(seconds, FLOAT32)
    losses = 1 - wins
    diagonal = ops.matmul(losses * losses, first) + ops.matmul(wins * wins, second)
    pair_of = np.zeros((count, count), np.int64)
    pair_of[np.triu_indices(count, 1)] = np.arange(len(firsts))
    identity = ops.constant(np.eye(count, dtype=bool))
    crossed = ops.gather(-wins * losses, ops.constant(pair_of + pair_of.T), 1)
    matrix = ops.where(identity, ops.expand_axis(diagonal, 2), crossed)

    def slopes(p: Value) -> Value:
        """How far each class is from balance."""
        product = ops.reduce_sum(matrix * ops.expand_axis(p, 1), 2)
        return ops.reduce_sum(p * product, 1, keep=True) - product

    def adjust(p: Value, which: Value) -> list[Value]:
        step = ops.where(which, slopes(p) / diagonal, 0)
        return [(p + step) / (1 + ops.reduce_sum(step, 1, keep=True))]

    def sweep(turn: Value, p: Value) -> list[Value]:
        unsettled = ops.reduce_max(ops.absolute(slopes(p)), 1, keep=True) >= 0.005 / count
        (adjusted,) = ops.scan(adjust, [p], [identity], count)
        again = (ops.reduce_max(ops.cast(unsettled, INT64)) > 0) & (turn < 100)
        return [again, turn + 1, ops.where(unsettled, adjusted, p)]

    start = ops.full(diagonal.shape, 1 / count, FLOAT32)
    return ops.while_loop(sweep, ops.constant(True), [ops.constant(1, INT64), start])[1]


@operator("ai.onnx.ml.SVMClassifier")
def support_vector_classifier(
    x: Value,
    *,
    coefficients: list[float],
    rho: list[float],
    classlabels_ints: Integers = None,
    classlabels_strings: Strings = None,
    kernel_params: Floats = None,
    kernel_type: Kernel = "LINEAR",
    post_transform: Transform = "NONE",
    prob_a: Floats = None,
    prob_b: Floats = None,
    support_vectors: Floats = None,
    vectors_per_class: Integers = None,
) -> tuple[Value, Value]:
    labels = one_of(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    count = len(labels)
    if not vectors_per_class:
        scores = _linear(x, coefficients, rho[:1], count)
        best = ops.arg_extreme("maximum", scores, 1)
        return chosen(labels, best), transformed(scores, post_transform)
    require(len(vectors_per_class) == count > 1, "it needs a count of vectors for each class")
    similar = _similarities(x, support_vectors, sum(vectors_per_class), kernel_type, kernel_params)
    # Each pair of classes has a classifier, which uses the vectors of those two classes alone.
    pairs = np.array(list(itertools.combinations(range(count), 2)))
    firsts, seconds = np.eye(count)[pairs.T]
    table = ops.reshape(_floats(coefficients), (count - 1, -1))
    parts = ops.split(similar, 1, vectors_per_class), ops.split(table, 1, vectors_per_class)
    sums = [ops.matmul(a, ops.transpose(b, (1, 0))) for a, b in zip(*parts, strict=True)]
    places = pairs * (count - 1) + pairs[:, ::-1] - [1, 0]
    scores = ops.reduce_sum(ops.gather(ops.concat(sums, 1), ops.constant(places), 1), 2)
    scores = scores + _floats(rho)
    won = ops.cast(scores > 0, FLOAT32)
    votes = ops.matmul(won, ops.constant(firsts - seconds, FLOAT32))
    best = ops.arg_extreme("maximum", votes + ops.constant(seconds.sum(0), FLOAT32), 1)
    if prob_a:
        wins = ops.sigmoid(-(scores * _floats(prob_a) + _floats(prob_b)))
        scores = _coupled(ops.clip(wins, 1e-7, 1 - 1e-7), firsts, seconds)
    elif count == 2:
        scores = ops.concat([-scores, scores], 1)
    return chosen(labels, best), transformed(scores, post_transform)
