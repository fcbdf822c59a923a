"""Write saved-file and pickle fixtures with a released version of bprop.

Usage, with that release importable as `bprop`:  python saved_fixtures.py COMMIT

The output, tests/machines/released/COMMIT.zip, represents files that users have, so it must not be
rewritten. Its `expected.json` contains the results that the release computed.
"""

import json
import pickle
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import numpy as np

from bprop import estimators, machines, trainers
from bprop import modules as m

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "machines" / "released"
_RNG = np.random.default_rng(0)
X = _RNG.normal(size=(40, 3))
Y = X @ [[1.0, 0.5], [-1.0, 0.0], [0.5, 2.0]] + _RNG.normal(size=(40, 2))
LABELS = np.where(Y[:, 0] > 0, "yes", "no")
IDS = np.array([[1, 2, 3, 0], [4, 1, -1, -1]])
INPUTS = {
    "rows": X[:4],
    "images": _RNG.normal(size=(2, 2, 9, 9)),
    "ids": IDS,
    "symbols": np.array([["a", "x"], ["b", "?"], ["c", "y"]]),
}
TABLE = {
    "width": [f"{value:.2f} kg" for value in X[:, 0]],
    "height": [None if value > 1 else value for value in X[:, 1].tolist()],
    "colour": np.where(X[:, 2] > 0, "red", "green").tolist(),
    "label": LABELS.tolist(),
}


def build_networks():
    """Return `{name: (network, name of its input)}`, which together use every built-in layer."""
    activations = [m.Identity(), m.StdSigmoid(), m.ReLU(), m.LeakyReLU(0.2), m.Tanh(3)]
    shared = m.NNLayer(3, 3)
    dense = m.Sequential(
        m.Sum(*activations),
        m.Residual(m.NN2Layer(3, 2, 3), m.Dropout(0.3), m.GaussianNoise(0.2)),
        m.Fork(shared, shared, join=m.Parallel(m.Bias(3), m.Sigmoid(3, 2.0), join=m.Add())),
        m.Concat(m.Softmax(), m.Sequential(m.RBF(3, 2, gain=-1), m.LogAdd(0.5)).freeze()),
    )
    convolutional = m.Sequential(
        m.Conv2D(2, 2, 2, table=[(0, 0), (1, 0), (1, 1)]),
        m.Subsample(2),
        m.Conv2D(2, 1, 3, padding=1),
        m.MaxPool2D(),
        m.Flatten(),
    )
    networks = {"dense": (dense, "rows"), "convolutional": (convolutional, "images")}
    if hasattr(m, "LSTM"):
        sequential = m.Sequential(
            *(m.Padding(-1), m.Embedding(5, 2), m.Conv1D(2, 2, 2, padding=(1, 0))),
            *(m.RNN(2, 2), m.GRU(2, 2), m.LSTM(2, 2), m.Attention(2, causal=True)),
            m.Recurrent(m.Sequential(m.Join(), m.NNLayer(5, 3)), 3),
            *(m.LayerNorm(3), m.Select(-1), m.Select(slice(2))),
        )
        normalised = m.Sequential(
            m.Fork(m.BatchNorm(3).freeze(), m.BatchNorm(3), join=m.Multiply()),
            *(m.ScaledLinear(3, 2), m.GELU(), m.Ensemble(2, [2, 2, 2], "tanh")),
        )
        networks |= {"sequences": (sequential, "ids"), "normalised": (normalised, "rows")}
    return networks


def build_machines():
    """Return `{name: (machine, name of its input)}`, with every layer, cost and encoder."""
    rng, result = np.random.default_rng(1), {}
    for name, (net, input_name) in build_networks().items():
        for param in net.params():
            param.x = rng.normal(size=param.x.shape)
        for buffer in net.named_buffers().values() if hasattr(m, "Buffer") else ():
            buffer.x = rng.uniform(0.5, 2, buffer.x.shape)
        result[name] = machines.Regressor(net), input_name

    def add_trained(name, machine, x=X, y=Y, input_name="rows"):
        trainers.Trainer(machine, rng=0, engine="numpy").fit(x, y, 2)
        result[name] = machine, input_name

    encoder = machines.Chain(machines.Log(5.0), machines.MinMax(), machines.Standardise())
    scaled = {"encoder": encoder, "target_encoder": machines.Standardise()}
    add_trained("huber", machines.Regressor(m.Linear(3, 2, 0), m.Huber(0.5), **scaled))
    for cost in m.SoftmaxCE(), m.BinaryCE(), m.PerceptronCost():
        classifier = machines.Classifier(m.Linear(3, 2, 0), cost, dtype=np.float32)
        add_trained(type(cost).__name__, classifier, y=LABELS)
    one_hot = machines.Regressor(m.Linear(5, 2, 0), m.Absolute(), encoder=machines.OneHot())
    add_trained("one_hot", one_hot, INPUTS["symbols"], Y[:3], "symbols")
    if hasattr(m, "Pruned"):
        encoder = machines.Chain(machines.RobustScale(2.0), machines.PiecewiseLinear(2))
        add_trained("quantiles", machines.Regressor(m.Linear(9, 2, 0), encoder=encoder))
        add_trained("pruned", machines.Regressor(m.NN2Layer(3, 4, 2, 0)))
        trainers.prune(trainers.Trainer(result["pruned"][0]), X, Y, 0.5)
    return result


def build_trainers():
    """Return `{name: trainer}`, with every optimiser and schedule."""
    optimisers = [
        trainers.SGD(trainers.InverseTime(0.05, 3), momentum=0.9),
        trainers.Adam(trainers.Cosine(0.05, 8)),
        trainers.DiagonalLM(trainers.StepDecay(0.01, 2)),
        trainers.Rprop(),
        trainers.LBFGS(),
    ]
    result = {}
    for optimiser in optimisers:
        name = type(optimiser).__name__
        net = m.Sequential(m.NNLayer(3, 3, 0), m.Linear(3, 2, 1))
        if name == "SGD":
            net.layers.insert(1, m.Dropout(0.2))
        batch_size = None if name in ("Rprop", "LBFGS") else 8
        result[name] = trainers.Trainer(
            machines.Regressor(net), optimiser, batch_size=batch_size, rng=0, engine="numpy"
        )
    return result


def fit_with_early_stopping(trainer, epochs, **options):
    """Validate on negated targets, so that the best epoch precedes the checkpoint."""
    stop = trainers.EarlyStopping(patience=4)
    return trainer.fit(X, Y, epochs, validation=(X, -Y), stop=stop, **options)


def write_saved_files(directory):
    expected = {"machines": {}, "trainers": {}}
    for name, (machine, input_name) in build_machines().items():
        machine.save(directory / f"{name}.npz")
        outputs = machine.outputs(INPUTS[input_name]).tolist()
        predictions = machine.predict(INPUTS[input_name]).tolist()
        expected["machines"][name] = input_name, outputs, predictions, repr(machine.net)

    recipe = trainers.Recipe(hidden=[2], epochs=3)
    machine = trainers.train_table(TABLE, "label", recipe).machine
    machine.save(directory / "table.npz")
    expected["table"] = machine.outputs(machine.encoder.parse(TABLE)).tolist()

    for name, trainer in build_trainers().items():
        trainer.fit(X, Y, 3)
        trainer.save(directory / f"{name}.npz")
        trainer.fit(X, Y, 2)
        expected["trainers"][name] = trainer.machine.outputs(X[:4]).tolist()

    def interrupt(trainer, history):
        if history.epochs == 4:
            raise KeyboardInterrupt

    path, trainer = directory / "mid_fit.npz", build_trainers()["Adam"]
    if hasattr(m, "BatchNorm"):  # the best weights then include buffers
        trainer.machine.net.layers.insert(0, m.BatchNorm(3))
    try:
        fit_with_early_stopping(trainer, 20, checkpoint=path, callbacks=interrupt)
    except KeyboardInterrupt:
        trainer = trainers.Trainer.load(path)
    saved_epoch, history = trainer.epoch, fit_with_early_stopping(trainer, 20)
    expected["mid_fit"] = {
        "saved_epoch": saved_epoch,
        "best_epoch": history.best_epoch,
        "validation_loss": history.validation_loss,
        "outputs": trainer.machine.outputs(X[:4]).tolist(),
    }
    return expected


def get_targets(estimator):
    return LABELS if isinstance(estimator, estimators.MLPClassifier) else np.abs(Y[:, 0])


def get_outputs(estimator):
    return getattr(estimator, "predict_proba", estimator.predict)(X[:4]).tolist()


def train_estimator(estimator, name):
    """Call `partial_fit` twice or `fit` once, as `name` specifies."""
    y = get_targets(estimator)
    options = {"classes": ["no", "yes"]} if y is LABELS else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning)
        if "partial" in name:
            return estimator.partial_fit(X, y, **options).partial_fit(X, y)
        return estimator.fit(X, y)


def write_pickles(directory):
    common = {"hidden_layer_sizes": 3, "max_iter": 6, "random_state": 0, "engine": "numpy"}
    common |= {"batch_size": 8, "learning_rate_init": 0.2}
    variants = {
        "paused": {"early_stopping": True, "warm_start": True, "validation_fraction": 0.3},
        "partial": {"solver": "sgd", "dropout": 0.1, "learning_rate_init": 0.02},
        "lbfgs": {"solver": "lbfgs", "warm_start": True},
    }
    models = {
        f"{cls.__name__}_{variant}": cls(**common | options)
        for cls in (estimators.MLPClassifier, estimators.MLPRegressor)
        for variant, options in variants.items()
    }
    common |= {"warm_start": True, "learning_rate_init": 0.01}
    models["poisson"] = estimators.MLPRegressor("poisson", **common)
    models["huber"] = estimators.MLPRegressor(cost=m.Huber(0.5), **common | {"engine": "auto"})
    expected = {}
    for name, estimator in models.items():
        train_estimator(estimator, name)
        if name == "huber":
            assert len(estimator.coefs_) == 2  # reading `coefs_` caches lists on the estimator
        data = pickle.dumps(estimator)
        (directory / f"{name}.pickle").write_bytes(data)
        resumed = train_estimator(pickle.loads(data), name)
        expected[name] = {
            "outputs": get_outputs(estimator),
            "resumed_outputs": get_outputs(resumed),
            "resumed_loss_curve": [float(loss) for loss in resumed.loss_curve_],
        }
    return expected


def main(commit):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        expected = write_saved_files(directory)
        if hasattr(m, "Buffer"):  # pickles of the first release are not supported
            expected["estimators"] = write_pickles(directory)
        (directory / "expected.json").write_text(json.dumps(expected))
        output_path = FIXTURE_DIRECTORY / f"{commit}.zip"
        with zipfile.ZipFile(output_path, "x", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(directory.iterdir()):
                archive.write(path, path.name)


if __name__ == "__main__":
    main(sys.argv[1])
