"""A Gaussian process over config features, which learns how much each feature matters."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

NOISE = 0.04
"""The share of the targets' variance that is first assumed to have no smooth cause."""
LOG_BOUNDS = (-9.0, 5.0)
TUNING_STEPS = 8


def load_libraries() -> None:
    """They take seconds, and are otherwise loaded by the first fit."""
    importlib.import_module("sklearn.gaussian_process")


@functools.cache
def _thread_pools() -> Any:
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """The matrices are small, and the other cores are busy building or timing kernels."""
    with _thread_pools().limit(limits=1, user_api="blas"):
        yield


class Surrogate:
    """Each fit starts from the last one's hyperparameters, so a few steps are enough."""

    def __init__(self, feature_weights: np.ndarray) -> None:
        # The logarithms of each feature's weight, of the signal's variance and of the noise's.
        self._expected = np.log(np.r_[feature_weights, 1.0, NOISE])
        self._hyperparameters = self._expected

    @_one_thread()
    def fit(self, features: np.ndarray, targets: np.ndarray, doubt: np.ndarray | float = 0.0) -> None:
        """`doubt` is extra noise variance for each target, as a share of the targets' variance."""
        from scipy.optimize import minimize

        self._offset, self._scale = targets.mean(), max(targets.std(), 0.01)
        data = (features, (targets - self._offset) / self._scale, doubt)
        self._hyperparameters = minimize(
            self._loss,
            self._hyperparameters,
            args=data,
            jac=True,
            method="L-BFGS-B",
            bounds=[LOG_BOUNDS] * len(self._expected),
            options={"maxiter": TUNING_STEPS, "maxfun": TUNING_STEPS},
        ).x
        self._process = _fitted_process(self._hyperparameters, *data)

    @_one_thread()
    def predict(self, features: np.ndarray) -> np.ndarray:
        return self._offset + self._scale * self._process.predict(_weighted(features, self._hyperparameters))

    @_one_thread()
    def forecast(self, features: np.ndarray) -> Forecast:
        return Forecast(self._process, _weighted(features, self._hyperparameters), self._offset, self._scale)

    def _loss(
        self, hyperparameters: np.ndarray, features: np.ndarray, targets: np.ndarray, doubt: np.ndarray | float
    ) -> tuple[float, np.ndarray]:
        """The negative log posterior and its gradient. The log-normal prior keeps a few results from overfitting.

        scikit-learn's own gradient builds an array of results x results x features, which is several times slower.
        """
        from scipy.linalg import cho_solve

        process = _fitted_process(hyperparameters, features, targets, doubt)
        points = process.X_train_
        misfit = cho_solve((process.L_, True), np.eye(len(points))) - np.outer(process.alpha_, process.alpha_)
        pull = misfit * process.kernel_.k1(points)
        by_weight = 0.5 * (points * (pull @ points - points * pull.sum(axis=1, keepdims=True))).sum(axis=0)
        gradient = np.r_[by_weight, 0.5 * pull.sum(), 0.5 * misfit.trace() * np.exp(hyperparameters[-1])]
        surprise = hyperparameters - self._expected
        return 0.5 * surprise @ surprise - process.log_marginal_likelihood_value_, gradient + surprise


class Forecast:
    """The mean and spread at some points, where the spread can allow for results that are still to come."""

    def __init__(self, process: Any, points: np.ndarray, offset: float, scale: float) -> None:
        from scipy.linalg import solve_triangular

        self._kernel, self._noise, self._points, self._scale = process.kernel_, np.min(process.alpha), points, scale
        covariance = self._kernel(process.X_train_, points)
        self.mean: np.ndarray = offset + scale * (process.alpha_ @ covariance)
        self._explained = [solve_triangular(process.L_, covariance, lower=True, check_finite=False)]
        self._variance = self._kernel.diag(points) - (self._explained[0] ** 2).sum(axis=0)

    @_one_thread()
    def expect_result(self, index: int) -> None:
        """Shrink the spread around a point that will be measured, so that a batch does not crowd one spot."""
        covariance = self._kernel(self._points[[index]], self._points)[0]
        covariance -= sum(rows[:, index] @ rows for rows in self._explained)
        row = covariance / np.sqrt(max(self._variance[index], 0.0) + self._noise)
        self._explained.append(row[None])
        self._variance -= row**2

    def expected_improvement(self, best: float) -> np.ndarray:
        from scipy.special import ndtr

        spread = self._scale * np.sqrt(np.maximum(self._variance, 1e-6))
        lead = (self.mean - best) / spread
        return spread * (lead * ndtr(lead) + np.exp(-(lead**2) / 2) / np.sqrt(2 * np.pi))


def informative(scores: np.ndarray, limit: int) -> np.ndarray:
    """At most `limit` indices: the best scores, and an even spread of the rest. A fit's cost is cubic in its points."""
    order = np.argsort(-scores, kind="stable")
    if len(order) <= limit:
        return order
    best = limit // 2
    return np.r_[order[:best], order[np.linspace(best, len(order) - 1, limit - best).astype(int)]]


def _weighted(features: np.ndarray, hyperparameters: np.ndarray) -> np.ndarray:
    return features * np.exp(hyperparameters[:-2] / 2)


def _fitted_process(
    hyperparameters: np.ndarray, features: np.ndarray, targets: np.ndarray, doubt: np.ndarray | float
) -> Any:
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF, ConstantKernel

    signal, noise = np.exp(hyperparameters[-2:])
    # The constant lets the mean differ from that of the results, which favour fast configs.
    kernel = ConstantKernel(signal) * RBF() + ConstantKernel(1.0)
    process = GaussianProcessRegressor(kernel, alpha=noise + doubt + 1e-4, optimizer=None)
    return process.fit(_weighted(features, hyperparameters), targets)
