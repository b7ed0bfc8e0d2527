"""A Gaussian process over config features, which learns how much each feature matters.

It is written in NumPy, since importing scikit-learn's takes longer than all the fits of a search.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator

import numpy as np
from threadpoolctl import ThreadpoolController

NOISE = 0.005
"""The share of the targets' variance that is first assumed to have no smooth cause."""
SHIFT = 0.1
"""The variance of the mean, which may differ from that of the results, since they favour fast configs."""
PRIOR_SPREAD = 0.6
"""Of the logarithm of each hyperparameter. It keeps a few results from ruling out a knob."""
TUNING_STEPS = 5

_LEADS = np.linspace(-12, 12, 481)
_LOG_IMPROVEMENTS = np.log(
    [lead * math.erfc(-lead / math.sqrt(2)) / 2 + math.exp(-(lead**2) / 2) / math.sqrt(2 * math.pi) for lead in _LEADS]
)

_thread_pools = functools.cache(ThreadpoolController)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """The matrices are small, and the other cores are busy building or timing kernels."""
    with _thread_pools().limit(limits=1, user_api="blas"):
        yield


class Surrogate:
    """Each fit starts from the last one's hyperparameters, so a few steps are enough."""

    def __init__(self, feature_weights: np.ndarray) -> None:
        # The logarithms of each feature's weight, of the signal's variance and of the noise's.
        self._expected = np.log(np.r_[feature_weights, 1.0, NOISE])
        self._hyperparameters = self._expected

    def fit(self, features: np.ndarray, targets: np.ndarray, doubt: np.ndarray | float = 0.0) -> None:
        """`doubt` is extra noise variance for each target, as a share of the targets' variance."""
        self._offset, self._scale = targets.mean(), max(targets.std(), 0.01)
        targets = (targets - self._offset) / self._scale
        # Rprop: a hyperparameter's step grows while its gradient keeps its sign, and halves when that turns.
        step, last = np.full(len(self._expected), 0.4), np.zeros(len(self._expected))
        for _ in range(TUNING_STEPS):
            gradient = self._gradient(features, targets, doubt)
            step *= np.where(gradient * last < 0, 0.5, np.where(gradient * last > 0, 1.2, 1.0))
            self._hyperparameters = self._hyperparameters - np.clip(gradient * PRIOR_SPREAD**2, -step, step)
            last = gradient
        self._points, _, self._precision = self._solve(features, doubt)
        self._coefficients = self._precision @ targets

    def forecast(self, features: np.ndarray) -> Forecast:
        points, (signal, noise) = self._weighted(features), np.exp(self._hyperparameters[-2:])
        covariance = signal * similarity(self._points, points) + SHIFT
        mean = self._offset + self._scale * (self._coefficients @ covariance)
        return Forecast(mean, points, covariance, self._precision @ covariance, signal, noise, self._scale)

    def _weighted(self, features: np.ndarray) -> np.ndarray:
        return features * np.exp(self._hyperparameters[:-2] / 2)

    def _solve(self, features: np.ndarray, doubt: np.ndarray | float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The weighted points, their similarities, and the inverse of their covariance."""
        points, (signal, noise) = self._weighted(features), np.exp(self._hyperparameters[-2:])
        alike = similarity(points, points)
        return points, alike, np.linalg.inv(signal * alike + SHIFT + np.eye(len(points)) * (noise + doubt + 1e-4))

    def _gradient(self, features: np.ndarray, targets: np.ndarray, doubt: np.ndarray | float) -> np.ndarray:
        """Of the negative log posterior, by the hyperparameters."""
        points, alike, precision = self._solve(features, doubt)
        signal, noise = np.exp(self._hyperparameters[-2:])
        coefficients = precision @ targets
        misfit = precision - np.outer(coefficients, coefficients)
        pull = signal * misfit * alike**2
        by_weight = (points * (pull @ points - points * pull.sum(axis=1, keepdims=True))).sum(axis=0)
        likelihood = np.r_[by_weight, signal * (misfit * alike).sum(), noise * misfit.trace()] / 2
        return likelihood + (self._hyperparameters - self._expected) / PRIOR_SPREAD**2


class Forecast:
    """The mean and spread at some points, where the spread can allow for results that are still to come."""

    def __init__(
        self,
        mean: np.ndarray,
        points: np.ndarray,
        covariance: np.ndarray,
        solved: np.ndarray,
        signal: float,
        noise: float,
        scale: float,
    ) -> None:
        self.mean, self._points, self._signal, self._noise, self._scale = mean, points, signal, noise, scale
        self._explained = [(solved, covariance)]
        self._variance = signal + SHIFT - (solved * covariance).sum(axis=0)

    @property
    def spread(self) -> np.ndarray:
        return self._scale * np.sqrt(np.maximum(self._variance, 1e-6))

    def chances_above(self, level: float) -> list[float]:
        """For each point's own result, which also has the part that has no smooth cause."""
        spread = np.hypot(self.spread, self._scale * math.sqrt(self._noise))
        return [math.erfc(each / math.sqrt(2)) / 2 for each in (level - self.mean) / spread]

    def expect_result(self, index: int) -> None:
        """Shrink the spread around a point that will be measured, so that a batch does not crowd one spot."""
        covariance = self._signal * similarity(self._points[[index]], self._points)[0] + SHIFT
        covariance -= sum(left[:, index] @ right for left, right in self._explained)
        row = covariance / np.sqrt(max(self._variance[index], 0.0) + self._noise + 1e-4)
        self._explained.append((row[None], row[None]))
        self._variance -= row**2

    def log_expected_improvement(self, best: float) -> np.ndarray:
        spread = self.spread
        return np.log(spread) + np.interp((self.mean - best) / spread, _LEADS, _LOG_IMPROVEMENTS)


def similarity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A rational quadratic kernel. Its long tail lets one result speak for its whole strategy."""
    halves = [np.einsum("ij,ij->i", points, points) / 2 for points in (first, second)]
    return 1 / (1 + halves[0][:, None] + halves[1] - first @ second.T)


def informative(scores: np.ndarray, limit: int) -> np.ndarray:
    """At most `limit` indices: the best scores, and an even spread of the rest. A fit's cost is cubic in its points."""
    order = np.argsort(-scores, kind="stable")
    if len(order) <= limit:
        return order
    best = limit // 2
    return np.r_[order[:best], order[np.linspace(best, len(order) - 1, limit - best).astype(int)]]
