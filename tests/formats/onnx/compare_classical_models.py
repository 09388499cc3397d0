"""Compares models from scikit-learn, XGBoost and LightGBM with ONNX Runtime.

It needs those three, `skl2onnx` and `onnxmltools`, which the tests do not.
"""

import sys
import warnings
from functools import partial

import lightgbm
import numpy as np
import onnxmltools
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType as TreeInput
from skl2onnx.common import data_types
from sklearn import (
    calibration,
    cluster,
    compose,
    decomposition,
    discriminant_analysis,
    ensemble,
    feature_extraction,
    impute,
    linear_model,
    multiclass,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.pipeline import make_pipeline

import shohin
from tests.formats.onnx.building import assert_same, reference

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(300, 6)).astype(np.float32)
X[:, 5] = RANDOM.integers(0, 8, 300)
AMOUNT = X[:, 0] + X[:, 1] * X[:, 2] + X[:, 5] % 3
THREE = np.digitize(AMOUNT, [0.3, 1.5])
TARGETS = {"two": THREE // 2 * 4 + 3, "three": THREE, "named": np.array(["b", "é", "a"])[THREE]}
HOLED = np.where(RANDOM.random(X.shape) < 0.1, np.nan, X)


def classifiers():
    return [
        linear_model.LogisticRegression(),
        linear_model.SGDClassifier(loss="log_loss"),
        linear_model.RidgeClassifier(),
        discriminant_analysis.LinearDiscriminantAnalysis(),
        svm.LinearSVC(),
        svm.SVC(),
        svm.SVC(kernel="poly", probability=True),
        svm.NuSVC(nu=0.2, kernel="sigmoid", probability=True),
        tree.DecisionTreeClassifier(),
        ensemble.RandomForestClassifier(9),
        ensemble.GradientBoostingClassifier(n_estimators=9),
        ensemble.HistGradientBoostingClassifier(max_iter=9),
        ensemble.AdaBoostClassifier(n_estimators=4),
        ensemble.BaggingClassifier(n_estimators=3),
        calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2, method="isotonic"),
        multiclass.OneVsRestClassifier(linear_model.LogisticRegression()),
        naive_bayes.GaussianNB(),
        neighbors.KNeighborsClassifier(),
        neural_network.MLPClassifier(8, max_iter=20),
    ]


def others():
    return [
        linear_model.Ridge(),
        svm.SVR(),
        svm.LinearSVR(),
        svm.OneClassSVM(),
        ensemble.ExtraTreesRegressor(9),
        ensemble.GradientBoostingRegressor(n_estimators=9),
        ensemble.IsolationForest(n_estimators=3),
        neighbors.KNeighborsRegressor(),
        cluster.KMeans(3),
        make_pipeline(preprocessing.StandardScaler(), decomposition.PCA(3)),
        make_pipeline(preprocessing.RobustScaler(), preprocessing.Normalizer("max")),
        make_pipeline(preprocessing.PolynomialFeatures(), preprocessing.Binarizer()),
        preprocessing.KBinsDiscretizer(encode="onehot-dense"),
    ]


def exported(estimator, x, y):
    return skl2onnx.to_onnx(estimator.fit(x, y), x, target_opset={"": 21, "ai.onnx.ml": 3})


def from_scikit_learn():
    for kind, y in TARGETS.items():
        for each in classifiers():
            yield f"{each}, {kind}", partial(exported, each, X, y), [X]
    for each in others():
        for x in (X, X.astype(np.float64)):
            yield f"{each}, {x.dtype}", partial(exported, each, x, AMOUNT), [x * 1.1]
    filling = make_pipeline(impute.SimpleImputer(), ensemble.RandomForestRegressor(3))
    yield "imputer", partial(exported, filling, HOLED, AMOUNT), [HOLED]
    words = np.array(["red", "green", "blue", "", "pink"], object)[RANDOM.integers(0, 5, (300, 2))]
    fill = impute.SimpleImputer(missing_values="", strategy="most_frequent")
    columns = compose.make_column_transformer(
        (make_pipeline(fill, preprocessing.OneHotEncoder(handle_unknown="ignore")), [0]),
        (preprocessing.OrdinalEncoder(), [1]),
    )
    table = make_pipeline(columns, linear_model.LogisticRegression()).fit(words, TARGETS["named"])
    types = [("x", data_types.StringTensorType([None, 2]))]
    unseen = np.array([["mauve", "red"], *words], object)
    yield "string columns", lambda: skl2onnx.convert_sklearn(table, initial_types=types), [unseen]
    rows = [dict(zip("abcdef", row, strict=True)) for row in X.tolist()]
    named = make_pipeline(feature_extraction.DictVectorizer(), linear_model.Ridge()).fit(
        rows, AMOUNT
    )
    pair = data_types.StringTensorType([1]), data_types.FloatTensorType([1])
    kinds = [("x", data_types.DictionaryType(*pair))]
    yield "dictionary", lambda: skl2onnx.convert_sklearn(named, initial_types=kinds), [rows[0]]


def from_tree_libraries():
    types = [("x", TreeInput([None, 6]))]
    for kind, y in {"two": THREE // 2, "three": THREE, "amount": AMOUNT}.items():
        role = "Regressor" if kind == "amount" else "Classifier"
        boosted = getattr(xgboost, f"XGB{role}")(n_estimators=9, n_jobs=1).fit(HOLED, y)
        yield f"XGBoost, {kind}", partial(onnxmltools.convert_xgboost, boosted, "g", types), [HOLED]
        light = getattr(lightgbm, f"LGBM{role}")(n_estimators=9, n_jobs=1, verbose=-1)
        light.set_params(min_data_per_group=5).fit(HOLED, y, categorical_feature=[5])
        yield f"LightGBM, {kind}", partial(onnxmltools.convert_lightgbm, light, "g", types), [HOLED]


def main():
    warnings.simplefilter("ignore")
    counts = {"agree": 0, "differ": 0, "cannot be made or run by the others": 0}
    for source in (from_scikit_learn, from_tree_libraries):
        for name, export, inputs in source():
            try:
                model = export()
                expected = reference(model, inputs)
            except Exception as error:
                print(f"{name}: skipped, {str(error)[:80]!r}")
                counts["cannot be made or run by the others"] += 1
                continue
            try:
                loaded = shohin.load(model.SerializeToString(), threads=1)
                assert_same(list(loaded.run(inputs).values()), expected, 1e-4)
                counts["agree"] += 1
            except (AssertionError, shohin.ShohinError) as error:
                print(f"{name}: {str(error)[:400]}")
                counts["differ"] += 1
    print(counts)
    return counts["differ"]


if __name__ == "__main__":
    sys.exit(main())
