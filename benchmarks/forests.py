"""Tree ensembles from scikit-learn, on one thread, against ONNX Runtime.

It needs `scikit-learn` and `skl2onnx`.
"""

import numpy as np

from benchmarks.tables import header, milliseconds, row
from benchmarks.turns import race

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(3000, 20)).astype(np.float32)
Y = np.digitize(X[:, 0] * X[:, 1] + X[:, 2] + RANDOM.normal(size=len(X)) * 0.3, [-0.5, 0.5])


def in_shohin(model, rows):
    import shohin

    loaded, x = shohin.load(model, threads=1), X[:rows]
    return lambda: loaded.run(x)["probabilities"]


def in_onnx_runtime(model, rows):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, feed = onnxruntime.InferenceSession(model, options), {"X": X[:rows]}
    return lambda: session.run(None, feed)[1]


def forests():
    from skl2onnx import to_onnx
    from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier

    estimators = {
        "Random forest, 100 trees": RandomForestClassifier(100, random_state=0),
        "Boosting, 300 trees": GradientBoostingClassifier(
            max_depth=5, max_features=3, random_state=0
        ),
    }
    header("Model", "Rows", "Shohin, ms", "ONNX Runtime, ms")
    for name, forest in estimators.items():
        model = to_onnx(forest.fit(X, Y), X, options={"zipmap": False}).SerializeToString()
        for rows in (1, 1000):
            times, _ = race({each: (each, (model, rows)) for each in (in_shohin, in_onnx_runtime)})
            row(name, rows, *map(milliseconds, times.values()))
