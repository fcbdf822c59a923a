"""Time `Trainer.step` against a jitted JAX step, and `predict` against ONNX Runtime.

python benchmarks/single_calls.py (needs Python 3.14 and
`pip install -e ".[test]" --group peers`). The networks are float32.
"""

import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
from workloads import LR, Softsign

from bprop.machines import Classifier, Encoder, Standardise
from bprop.modules import Bias, Linear, Sequential, SoftmaxCE
from bprop.trainers import SGD, Trainer

X = np.random.default_rng(0).standard_normal((1_000_000, 20), np.float32)
Y = (X[:, 0] > 0).astype(np.int32)


def time_calls(function: Callable[[], object], n_calls: int) -> float:
    time.sleep(0.2)  # wait for the previous library's threads to stop spinning
    return timeit.timeit(function, number=n_calls)


def measure_microseconds(*functions: Callable[[], object], n_calls: int) -> list[float]:
    """Return each function's time per call, as the best of seven interleaved rounds."""
    rounds = [[time_calls(function, n_calls) for function in functions] for _ in range(7)]
    return (np.min(rounds, axis=0) / n_calls * 1e6).tolist()


def train_classifier(encoder: Encoder | None = None) -> Classifier:
    """Return a 20-64-2 classifier with a user-defined activation."""
    net = Sequential(Linear(20, 64, rng=0), Softsign(64), Linear(64, 2, rng=1), Bias(2))
    machine = Classifier(net, SoftmaxCE(), encoder=encoder, dtype=np.float32)
    Trainer(machine).fit(X[:100], Y[:100], 1)
    return machine


def prepare_jax_step(x: np.ndarray, y: np.ndarray) -> Callable[[], float]:
    """The batch is already on the device. Like `Trainer.step`, the step returns a Python float."""

    def compute_loss(params: list[Any], x: Any, y: Any) -> Any:
        logits = jax.nn.soft_sign(x @ params[0] + params[1]) @ params[2] + params[3]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1).mean()

    @jax.jit
    def train_step(params: list[Any], x: Any, y: Any) -> tuple[list[Any], Any]:
        value, gradients = jax.value_and_grad(compute_loss)(params, x, y)
        return [p - LR * g for p, g in zip(params, gradients, strict=True)], value

    params, batch = (
        [jnp.asarray(p.x.T) for p in train_classifier().params()],
        (jnp.array(x), jnp.array(y)),
    )

    def run_step() -> float:
        params[:], value = train_step(params, *batch)
        return float(value)

    return run_step


def print_row(name: str, bprop_time: float, peer_time: float, unit: str) -> None:
    print(f"| {name} | {bprop_time:.1f} {unit} | {peer_time:.1f} | {peer_time / bprop_time:.1f}× |")


def main() -> None:
    print("| call | bprop | peer | ratio |\n" + "| --- " * 4 + "|")
    for n_rows in 1, 32:
        step = partial(Trainer(train_classifier(), SGD(LR)).step, X[:n_rows], Y[:n_rows])
        bprop_time, peer_time = measure_microseconds(
            step, prepare_jax_step(X[:n_rows], Y[:n_rows]), n_calls=5000
        )
        print_row(f"`step`, batch {n_rows}; JAX", bprop_time, peer_time, "µs")
    for encoder in None, Standardise():
        machine = train_classifier(encoder)
        with tempfile.TemporaryDirectory() as directory:
            machine.export(Path(directory, "model.onnx"))
            session = onnxruntime.InferenceSession(Path(directory, "model.onnx"))
        model_input, labels_name = session.get_inputs()[0], session.get_outputs()[0].name
        x = X.astype(float if "double" in model_input.type else np.float32)
        for n_rows, n_calls, unit, scale in (1, 5000, "µs", 1), (len(x), 1, "ms", 1e3):
            run_session = partial(session.run, [labels_name], {model_input.name: x[:n_rows]})
            bprop_time, peer_time = measure_microseconds(
                partial(machine.predict, x[:n_rows]), run_session, n_calls=n_calls
            )
            name = f"`predict`, {n_rows:,} rows{', encoded' if encoder else ''}; ONNX Runtime"
            print_row(name, bprop_time / scale, peer_time / scale, unit)


if __name__ == "__main__":
    main()
