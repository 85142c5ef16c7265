"""Raising the resolution, and the order of the η² term, until a result is accurate."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from jaxscm.activations.base import AbstractActivation
from jaxscm.activations.inspection import undeclared_kink
from jaxscm.averages import accuracy
from jaxscm.averages.methods import Scheme
from jaxscm.averages.quartic import orders
from jaxscm.averages.quartic.choice import ClosedForm, Method, PairSeries, term_for

Result = TypeVar("Result")


class Shortfall(NamedTuple):
    """What an attempt lacked."""

    pairs: float | None  # The error of I2 and I3, if it is too large.
    eta_term: float | None  # By what factor the error of the η² term is too large, if it is.
    variance: float | None  # The largest that it met.

    @classmethod
    def of(
        cls, error: float, pairs: float, eta_term: float, promise: float, variance: float
    ) -> "Shortfall":
        """`pairs` and `eta_term` are what a curve may have lost through each."""
        excess = None if eta_term <= promise else eta_term / promise
        return cls(None if pairs <= promise else error, excess, variance)


@dataclasses.dataclass(frozen=True)
class Request:
    """The options that set the accuracy. What is None may be raised; the rest stays as given."""

    activations: tuple[AbstractActivation, ...]  # The student first, and the teacher last.
    order: int | None = None
    resolution: int | None = None
    method: Method | None = None  # None leaves the η² term out.
    quadruples: int = 1  # How many I4 there are in one evaluation.
    grid: int = 0  # The least resolution at which the η² term's series samples a pair.
    differentiated: bool = False  # Whether the activations' parameters will be.

    @property
    def promise(self) -> float:
        """The absolute error that a result may have without a warning."""
        if self.method is None or isinstance(self.method, ClosedForm):
            return accuracy.promised_accuracy(self.activations[0], self.activations[-1])
        assert self.method.tolerance is not None
        return self.method.tolerance

    def scheme(self) -> Scheme:
        assert self.resolution is not None
        term = None if self.method is None else term_for(self.method, self.activations, self.grid)
        return Scheme.of(self.resolution, self.order, term)


def refine(
    attempt: Callable[[Scheme], tuple[Result, Shortfall | None]],
    asked: Request,
    variance: float | None,
    traced: bool = False,
    lacked: Sequence[Shortfall] = (),
) -> tuple[Result, Request]:
    """The first result that is good enough or cannot become so, and the settings that gave it.

    `lacked` tells of attempts that were compiled and run elsewhere.
    """
    tried = functools.reduce(
        functools.partial(raised, asked), lacked, first_try(asked, variance, traced)
    )
    while True:
        result, shortfall = attempt(tried.scheme())
        better = tried if shortfall is None else raised(asked, tried, shortfall)
        if (better.resolution, better.method) == (tried.resolution, tried.method):
            return result, tried
        tried = better


def raised(asked: Request, tried: Request, shortfall: Shortfall) -> Request:
    resolution = _resolution_after(asked, tried, shortfall)
    method = _method_after(asked, tried, shortfall)
    return dataclasses.replace(tried, resolution=resolution, method=method)


def first_try(asked: Request, variance: float | None, traced: bool) -> Request:
    grid = accuracy.grid_for_detail(asked.activations, variance)
    if traced and variance is not None:
        variance *= 2  # There is no second try, and a student may outgrow its teacher.
    resolution = asked.resolution or accuracy.first_resolution(
        asked.activations, variance, asked.order, asked.differentiated
    )
    method = asked.method
    if isinstance(method, PairSeries) and method.order is None:
        aim = asked.promise / (5 if traced else 1)
        order = orders.first_order(asked.activations, variance, aim, asked.quadruples)
        method = dataclasses.replace(method, order=order)
    return dataclasses.replace(asked, resolution=resolution, method=method, grid=grid)


def _resolution_after(asked: Request, tried: Request, shortfall: Shortfall) -> int | None:
    last, ladder = tried.resolution, accuracy.LADDER
    if asked.resolution or shortfall.pairs is None or last is None or last >= ladder[-1]:
        return last
    # The last rung gains a few digits at best, and so do all rungs together at a kink.
    if not shortfall.pairs < 1e-4 and (last >= ladder[-2] or _has_undeclared_kink(asked)):
        return last
    guess = accuracy.first_resolution(asked.activations, shortfall.variance, asked.order)
    return accuracy.rung_from(max(guess, min(2 * last, ladder[-2]), last + 1))


def _method_after(asked: Request, tried: Request, shortfall: Shortfall) -> Method | None:
    method, free = tried.method, isinstance(asked.method, PairSeries) and not asked.method.order
    if not free or shortfall.eta_term is None or _has_undeclared_kink(asked):
        return method
    assert isinstance(method, PairSeries) and method.order is not None
    order = orders.next_order(asked.activations, method.order, shortfall.eta_term, asked.quadruples)
    return dataclasses.replace(method, order=order)


def _has_undeclared_kink(request: Request) -> bool:
    return any(undeclared_kink(g) is not None for g in request.activations)
