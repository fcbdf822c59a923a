"""The estimators' base class: scikit-learn's conventions around a machine and its trainer."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from ..machines.export.exporting import Output, export
from ..modules.state import Array
from ..trainers import DivergenceError, History, Trainer, holdout
from ..trainers.best_epoch import BestEpoch
from ..trainers.networks import require_training_memory
from ..trainers.sampling import validate_weights
from . import advice
from .monitor import EpochMonitor, StoppingState
from .network import Network, get_layer_sizes
from .rows import Matrix, Rows, Table, are_valid_targets, compute_checksum, to_dense_floats


class BaseMLP(Network):
    """A subclass defines the target encoding, the machine and the score."""

    _saved_fields = _legacy_fields = (("seed", "_seed"), ("paused", "_paused"))

    history_: History
    _seed: int  # seeds the shuffling and the validation split
    #: If the fit reached `max_iter`: a key of its data, settings and weights, and its state.
    _paused: tuple[tuple[object, ...], StoppingState] | None = None

    def fit(
        self,
        X: Table,
        y: Table,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: Table | None = None,
        y_val: Table | None = None,
    ) -> Self:
        """Train on `X`, of shape (rows, columns), and `y`, of shape (rows,) or (rows, outputs).

        `sample_weight` has one weight per row. `X_val` and `y_val` are the validation set; without
        them, `early_stopping` holds out rows of `X`. With `early_stopping`, the estimator has the
        best epoch's weights even after divergence or `KeyboardInterrupt`.
        """
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val must both be passed, or both be None")
        with self._rollback_on_error():
            training = self._prepare_training(X, y, sample_weight, classes=None, is_partial=False)
            validation = None
            if X_val is not None and y_val is not None:
                x, targets = self._validate_data_pair(X_val, y_val, reset=False)
                x = to_dense_floats(x, training.x.dtype)
                validation = Rows(x, self._encode_targets(targets))
            elif self.early_stopping:
                training, validation = self._split_validation(training)
            has_converged = self._train_until_stopped(training, validation)
        self._warn_about_poor_fit(training, has_converged)
        return self

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX file that computes `predict`, and a classifier's `predict_proba`.

        Its input has shape (rows, columns) and dtype `machine_.dtype`.
        """
        check_is_fitted(self)
        example = np.random.default_rng(0).standard_normal((4, self.n_features_in_))
        export(self.machine_, self._list_exported_outputs(), path, [example])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _fit_targets(
        self, y: Array, classes: ArrayLike | None, is_first: bool, is_partial: bool
    ) -> int:
        """Set the fitted attributes that describe `y`, and return the number of outputs."""
        raise NotImplementedError

    def _list_exported_outputs(self) -> list[Output]:
        raise NotImplementedError

    def _encode_targets(self, y: Array) -> Array:
        """Return `y` in the encoding that the machine accepts."""
        return y

    def _compute_score(self, rows: Rows) -> float:
        """Return the result of `score` for validated `rows`."""
        raise NotImplementedError

    def _compare_with_baseline(self, rows: Rows) -> str | None:
        """Return a message with both scores, if the best constant prediction is no worse."""
        raise NotImplementedError

    def _diagnose_scaling(self, rows: Rows) -> list[str | None]:
        return [advice.diagnose_input_scale(self, rows.x)]

    def _compute_sample_weights(self, y: Array, sample_weights: Array | None) -> Array | None:
        return sample_weights

    def _get_strata(self, targets: Array) -> Array | None:
        """Return the labels by which the validation split is stratified, or None."""
        return None

    def _get_loss_scale(self) -> float:
        """Return the ratio of scikit-learn's loss to the trainer's mean energy."""
        return 1.0

    def _partial_fit(
        self, X: Table, y: Table, sample_weight: ArrayLike | None, classes: ArrayLike | None
    ) -> Self:
        if self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        with self._rollback_on_error():
            training = self._prepare_training(X, y, sample_weight, classes, is_partial=True)
            lr_reduction_count = 0 if self._paused is None else self._paused[1].lr_reduction_count
            state = StoppingState(lr_reduction_count=lr_reduction_count)
            self._run_trainer(training, None, state, epochs=1, may_step=True)
            self._paused = (), StoppingState(lr_reduction_count=lr_reduction_count)
        return self

    @contextmanager
    def _rollback_on_error(self) -> Iterator[None]:
        """Validate the parameters, and restore the attributes if the block rejects its input."""
        self._validate_settings()
        attributes = dict(vars(self))
        try:
            yield
        except DivergenceError as error:
            raise ValueError(
                f"training diverged in epoch {self.n_iter_ + 1}; scale X (and a regressor's y), "
                "for example with StandardScaler, or lower learning_rate_init"
            ) from error
        except Exception:
            vars(self).clear()
            vars(self).update(attributes)
            raise

    def _prepare_training(
        self,
        X: Table,
        y: Table,
        sample_weight: ArrayLike | None,
        classes: ArrayLike | None,
        is_partial: bool,
    ) -> Rows:
        """Validate and return the training rows, and create the machine if necessary."""
        reuses_weights = self.__sklearn_is_fitted__() and (is_partial or self.warm_start)
        machine = self.machine_ if reuses_weights else None
        is_first = machine is None or self._trainer is None
        x, y = self._validate_data_pair(X, y, reset=is_first)
        n_outputs = self._fit_targets(y, classes, is_first, is_partial)
        sample_weights = None if sample_weight is None else validate_weights(sample_weight, len(y))
        weight = self._compute_sample_weights(y, sample_weights)

        n_rows, n_columns = cast(tuple[int, int], x.shape)
        sizes = [n_columns, *self._get_hidden_sizes(), n_outputs]
        if machine is not None and sizes != get_layer_sizes(machine.net):
            raise ValueError(
                "warm_start and partial_fit require unchanged layer sizes: fitted "
                f"{get_layer_sizes(machine.net)}, requested {sizes}; refit a sklearn.base.clone"
            )
        dtype = self._choose_dtype(x.dtype, n_rows * n_columns) if is_first else self.machine_.dtype
        require_training_memory(sizes, n_rows, self._get_batch_size(n_rows), dtype.itemsize)
        rows = Rows(to_dense_floats(x, dtype), self._encode_targets(y), weight)
        if is_first:
            self._initialise_model(sizes, dtype, reuses_weights)
        self._coefs = self._intercepts = None  # detach the lists that the user references
        return rows

    def _validate_data_pair(self, X: Table, y: Table, reset: bool) -> tuple[Matrix, Array]:
        x = None if reset else self._try_numeric_array(X)
        if x is not None and are_valid_targets(y, len(x)):
            return x, cast(Array, y)
        x, y = validate_data(
            self,
            X,  # pyright: ignore[reportArgumentType]
            y,  # pyright: ignore[reportArgumentType]
            reset=reset,
            accept_sparse="csr",
            dtype=[np.float64, np.float32],
            multi_output=True,
        )
        if sparse.issparse(y):
            y = cast(sparse.csr_array, y).toarray()
        return cast(Matrix, x), cast(Array, y)

    def _initialise_model(self, sizes: list[int], dtype: np.dtype, reuses_weights: bool) -> None:
        """Reset the training state, with random weights or the weights that the user assigned."""
        random = check_random_state(self.random_state)
        if reuses_weights:
            self._build_machine(self.coefs_, self.intercepts_, dtype)
        else:
            self._build_machine(*self._sample_initial_weights(sizes, random), dtype)
        self._seed = int(random.randint(2**31))
        self._paused = None
        self.t_ = 0
        self.loss_ = np.nan
        self.loss_curve_ = []
        self.best_loss_ = self.best_validation_score_ = None
        self.validation_scores_ = self.validation_loss_curve_ = None

    def _split_validation(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return the training rows and the validation rows. Each warm start has the same split."""
        strata = self._get_strata(rows.targets)
        train_indices, validation_indices = holdout(
            len(rows.x), self.validation_fraction, self._seed, strata
        )
        if len(validation_indices) < 2:
            raise ValueError(
                f"The validation set is too small: validation_fraction={self.validation_fraction} "
                "holds out fewer than 2 rows"
            )
        return rows.take(train_indices), rows.take(validation_indices)

    def _train_until_stopped(self, training: Rows, validation: Rows | None) -> bool:
        """Train for at most `max_iter` epochs, and return whether the stopping criterion was met.

        A warm start resumes a fit that `max_iter` ended, if the rows, the weights and the
        optimiser's settings are unchanged. Otherwise the losses would not be comparable.
        """
        key = (
            training.compute_checksum(),
            None if validation is None else validation.compute_checksum(),
            (self.solver, self.learning_rate, self.learning_rate_init, self.alpha),
            (self.early_stopping, self.tol == "auto"),
        )
        machine, previous_fit = self.machine_, BestEpoch()
        previous_score = self.best_validation_score_
        if self.t_ and self.early_stopping and validation is not None:
            previous_fit.update(self._get_loss_scale() * validation.compute_loss(machine), machine)
        if self._paused is not None and self._paused[0] == (key, self._compute_weights_checksum()):
            state = self._paused[1]
            if state.last is not None:
                if not self.early_stopping:
                    previous_fit.update(self.loss_, machine)
                state.last.restore()
        else:
            state = StoppingState()
            if validation is not None:
                self.best_validation_score_ = -np.inf
        self._paused = None
        try:
            has_converged = self._run_trainer(training, validation, state, self.max_iter)
        except BaseException as error:
            if self.early_stopping and state.best.score < previous_fit.score:
                state.best.restore()
            elif previous_fit.snapshot and (self.early_stopping or isinstance(error, Exception)):
                previous_fit.restore()
                self.best_validation_score_ = previous_score
            raise
        if not has_converged:
            self._paused = (key, self._compute_weights_checksum()), state
        return has_converged

    def _compute_weights_checksum(self) -> int:
        return compute_checksum(param.x for param in self.machine_.params())

    def _run_trainer(
        self,
        training: Rows,
        validation: Rows | None,
        state: StoppingState,
        epochs: int,
        may_step: bool = False,
    ) -> bool:
        """Train for at most `epochs` epochs, and return whether the stopping criterion was met."""
        trainer = self._configure_trainer(training)
        self.n_iter_ = 0
        if self.best_loss_ is None and not self.early_stopping:
            self.best_loss_ = np.inf
        if validation is not None:
            self.validation_scores_ = self.validation_scores_ or []
            self.validation_loss_curve_ = self.validation_loss_curve_ or []
        rows = training, validation
        monitor = EpochMonitor(
            self, trainer.optimiser, state, rows, self._get_loss_scale(), self._compute_score
        )
        if may_step and (history := run_epoch_as_step(trainer, training)):
            self.history_ = history
            monitor(history)
            return False
        self.history_ = trainer.fit(
            training.x,
            training.targets,
            epochs,
            validation=None if validation is None else (validation.x, validation.targets),
            stop=monitor,
            sample_weight=training.weight,
        )
        monitor.select_final_weights()
        return monitor.has_converged

    def _configure_trainer(self, rows: Rows) -> Trainer:
        """Return the trainer, with the current parameters and its optimiser and random state."""
        if self._trainer is None:
            self._trainer = Trainer(self.machine_, rng=self._seed, progress=False)
        trainer = self._trainer
        trainer.batch_size = self._get_batch_size(len(rows.x))
        mean_weight = 1.0
        if rows.weight is not None and rows.weight.any():
            mean_weight = float(rows.weight.mean())
        optimiser = self._create_optimiser(trainer.batch_size * mean_weight)
        if vars(optimiser) | {"lr": 0} == vars(trainer.optimiser) | {"lr": 0}:
            trainer.optimiser.lr = optimiser.lr  # a new optimiser would require recompilation
        else:
            trainer.optimiser = optimiser
        trainer.shuffle = bool(self.shuffle)
        trainer.engine = self.engine
        return trainer

    def _warn_about_poor_fit(self, rows: Rows, has_converged: bool) -> None:
        reached_max_iter = self.n_iter_ == self.max_iter and not has_converged
        scores = self._compare_with_baseline(rows)
        if not (reached_max_iter or scores):
            return
        scale_advice = "; ".join(filter(None, self._diagnose_scaling(rows)))
        if reached_max_iter:
            message = (
                f"Maximum iterations ({self.max_iter}) reached before training converged; "
                f"{advice.suggest_longer_training(self)}."
            )
            if scale_advice:
                message += f" Also, {scale_advice}."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        if scores:
            message = (
                f"The fit is no better than a constant on the training rows: {scores}. "
                f"The likely cause is that {scale_advice or advice.diagnose_settings(self)}."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def _map_outputs(self, X: Table, transform: Callable[[Array], Array]) -> Array:
        """Return `transform` of the network's outputs, which are float64 unless `X` is float32."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        machine = self.machine_
        x = self._try_numeric_array(X)
        if x is None:
            checked = validate_data(self, X, accept_sparse="csr", reset=False)  # pyright: ignore[reportArgumentType]
            x = cast(Array, checked)
        dtype = np.float32 if x.dtype == np.float32 else np.float64
        return machine.map_outputs(x, lambda outputs: transform(outputs.astype(dtype, copy=False)))

    def _try_numeric_array(self, X: Table) -> Array | None:
        """Return `X` as an array if it is numeric and has the fitted columns, or else None.

        Such input skips scikit-learn's validation, which takes longer than predicting one row. The
        machine still rejects NaN.
        """
        names = getattr(self, "feature_names_in_", None)
        if names is None:
            has_fitted_columns = type(X) is np.ndarray
        else:
            has_fitted_columns = list(getattr(X, "columns", ())) == names.tolist()
        if not has_fitted_columns:
            return None
        x = np.asarray(X)
        is_numeric = x.dtype.kind in "fiub" and x.size > 0 and x.shape[1:] == (self.n_features_in_,)
        return x if is_numeric else None


def run_epoch_as_step(trainer: Trainer, rows: Rows) -> History | None:
    """Run an epoch of one batch as a single step. Return None if it requires `Trainer.fit`."""
    if trainer.batch_size != len(rows.x) or not trainer.epoch:
        return None
    if rows.weight is not None and not rows.weight.any():  # `fit` raises for all-zero weights
        return None
    weight = None if rows.weight is None else rows.weight / rows.weight.mean()
    loss = trainer.step(rows.x, rows.targets, weight)
    trainer.epoch += 1
    engine, reason = trainer.history.engine, trainer.history.engine_reason
    return History([loss], stop_reason="ran all 1 epochs", engine=engine, engine_reason=reason)


def has_partial_fit(model: BaseMLP) -> bool:
    """Return whether `partial_fit` is available. It is not for the full-batch L-BFGS solver."""
    if model.solver == "lbfgs":
        raise AttributeError(f'partial_fit requires solver="adam" or "sgd", not {model.solver!r}')
    return True
