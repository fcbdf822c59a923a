"""The perceptron rule, which is SGD on `PerceptronCost`, one row at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..machines import Classifier, Encoder
from ..machines.base import Inputs
from ..modules import Bias, Linear, PerceptronCost, Sequential
from ..modules.state import Seed
from .history import History
from .monitor import StoppingCriterion
from .optimisers import SGD, LearningRate
from .trainer import Trainer, as_list


class Perceptron(Trainer):
    """After each mistake: weight += lr · target · inp, and bias += lr · target, for targets of ±1

    It creates its `machine`, with `n_in` inputs and zero weights. With `n_out=1` it separates two
    classes; with an output per class it trains one-versus-rest, and predicts the largest output.
    `Machine` and `Trainer` describe the other arguments.
    """

    def __init__(
        self,
        n_in: int,
        n_out: int = 1,
        *,
        lr: LearningRate = 1.0,
        encoder: Encoder | None = None,
        dtype: DTypeLike = np.float64,
        shuffle: bool = True,
        rng: Seed = None,
        engine: str = "auto",
    ) -> None:
        linear = Linear(n_in, n_out)
        linear.weight.x = 0.0
        net = Sequential(linear, Bias(n_out))
        machine = Classifier(net, PerceptronCost(), encoder=encoder, dtype=dtype)
        super().__init__(machine, SGD(lr), batch_size=1, shuffle=shuffle, rng=rng, engine=engine)

    def fit(
        self,
        x: Inputs,
        y: ArrayLike,
        epochs: int = 30,
        *,
        stop: StoppingCriterion | Sequence[StoppingCriterion] = (),
        **options: Any,
    ) -> History:
        """Train as `Trainer.fit` does, and also stop after an epoch with no misclassification."""
        weights = [self._flatten_weights()]

        def check_convergence(history: History) -> str | None:
            # A misclassification with an output of 0 has zero energy, but updates the weights.
            weights[:] = weights[-1], self._flatten_weights()
            if history.train_loss[-1] == 0 and np.array_equal(weights[0], weights[1]):
                return f"converged: no mistake in epoch {history.epochs}"
            return None

        return super().fit(x, y, epochs, stop=[check_convergence, *as_list(stop)], **options)

    def _flatten_weights(self) -> np.ndarray:
        return np.concatenate([param.x.ravel() for param in self.machine.params()])
