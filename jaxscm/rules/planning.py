"""Deciding before a run how a rule is averaged along lines, and how finely to try next.

The cost grows steeply with the number of coordinates, so each that can be proved idle is left out.
A number that is traced or swept proves nothing.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxscm._core.inputs import concrete, is_traced
from jaxscm._core.modules import cached_by_value
from jaxscm._core.precision import by_precision, epsilon
from jaxscm.activations.base import AbstractActivation
from jaxscm.activations.inspection import sample
from jaxscm.activations.named import linear
from jaxscm.averages import Errors, Request, Scheme, accuracy
from jaxscm.averages.quartic.choice import Lattice, Method
from jaxscm.inputs.base import Inputs
from jaxscm.rules.bends import checked_loss, has_jump, true_bends
from jaxscm.rules.losses import squared
from jaxscm.rules.noise import is_made_of_parabolas
from jaxscm.rules.plan import USUAL_RESOLUTION, Integrand, LinePlan
from jaxscm.rules.rule import Rule
from jaxscm.rules.symmetry import is_symmetric

MAX_FIELDS = 6
MAX_ROUGH_FIELDS = 64
ROUGH = 1e-3  # The least tolerance for more than `MAX_FIELDS`.
_GAIN = 3  # By which a doubling of the resolution lowers the error, where it converges slowly.
_MOST_DOUBLINGS = 3  # In one go. A large error says little of how fast it will fall.
_ROUNDING_NOISE = 0.15  # From here on, noise leaves no bend that a lattice would notice.
_MOST_TURNS = 7
_POINTS = np.sinh(np.linspace(-7, 7, 4096))  # At which an activation is looked at.


def needs_lines(
    rule: Rule, inputs: Inputs, shape: tuple[int, int], method: Method | None, order: int | None
) -> bool:
    """False if pairs serve: where ψ is a sum over the units, and their series are accurate."""
    if type(rule.loss) is not squared or (rule.classify and not inputs._is_labelled):
        return True
    if not inputs._shape_of_clouds:
        return False
    if method is not None or order is not None:
        return isinstance(method, Lattice)
    # One unit is promised six digits, which the series of a shifted kink cannot give.
    is_small = shape[0] == 1 and _count_fields(inputs, shape) <= MAX_FIELDS
    return is_small and _count_kinks(rule, inputs) > 0


def _count_kinks(rule: Rule, inputs: Inputs) -> int:
    teacher = () if inputs._is_labelled else (rule.teacher,)
    backward = () if rule.surrogate is None else (rule.backward,)
    return sum(len(g.kinks) for g in (rule.student, *backward, *teacher))


def _count_fields(inputs: Inputs, shape: tuple[int, int]) -> int:
    return shape[0] if inputs._is_labelled else sum(shape)


def _require_at_most(limit: int, inputs: Inputs, shape: tuple[int, int], purpose: str) -> None:
    if (fields := _count_fields(inputs, shape)) > limit:
        width = "K" if inputs._is_labelled else "K + M"
        raise ValueError(f"{width} = {fields} is past the limit of {limit} for {purpose}.")


def as_lattice(
    method: Method | None, order: int | None, rule: Rule, inputs: Inputs, shape: tuple[int, int]
) -> Lattice:
    """With its tolerance filled in, if it can run at this width."""
    what = f"the loss {rule.loss!r}"
    if type(rule.loss) is squared:
        what = "classify=True" if rule.classify else "Lattice"
    if order is not None:
        raise ValueError(f"order cuts the Hermite series, and {what} has none; leave order out.")
    if not isinstance(method, Lattice | None):
        raise ValueError(f"{type(method).__name__} cannot average {what}; leave method out.")
    tolerance = None if method is None else method.tolerance
    K = shape[0]
    _require_at_most(MAX_ROUGH_FIELDS, inputs, shape, what)
    if tolerance is None or tolerance < ROUGH:
        remedy = "; use a narrower network, or ask for less with method='lattice:0.01'"
        _require_at_most(MAX_FIELDS, inputs, shape, f"accurate averages with {what}{remedy}")
    if K > MAX_FIELDS and rule.dropout is not None:
        raise ValueError(f"With {what}, dropout takes at most {MAX_FIELDS} units, got K = {K}.")
    return Lattice(tolerance or promise_for(K))


def promise_for(K: int) -> float:
    return by_precision(float64=1e-6 if K == 1 else 1e-4, float32=1e-2)


def plan_lines(
    rule: Rule, inputs: Inputs, K: int, has_biases: bool, drives: bool, varied: Collection[str]
) -> LinePlan:
    """`drives` says whether the rates need lines too. The fields in `varied` may have any value."""
    _require_at_most(MAX_ROUGH_FIELDS, inputs, (K, len(rule.teacher_v)), "counting errors")
    digest = checked_loss(rule.loss) if drives else ""
    bends = true_bends(rule.loss, digest) if drives else ()
    has_teacher = not inputs._is_labelled
    has_thresholds = rule.classify and has_teacher
    is_known = not ("teacher" in varied or is_traced(rule.teacher))
    has_known_weights = not ("teacher_v" in varied or is_traced(rule.teacher_v))
    M = len(rule.teacher_v)
    kinks = _count_kinks(rule, inputs)
    may_jump = kinks > 0 and (_may_jump(rule.student) or _may_jump(rule.teacher))

    def integrand(is_noisy: bool, has_bends: bool) -> Integrand:
        is_linear = has_teacher and isinstance(rule.teacher, linear)
        if has_thresholds and is_known and has_known_weights and not is_noisy:
            is_linear = is_linear or _has_linear_sign((rule.teacher, rule.teacher_v))
        if has_teacher:
            others = (1 if is_linear else M + is_noisy) - rule.classify
        else:
            others = int(is_noisy and not rule.classify)
        thresholds = int(has_thresholds)
        if has_thresholds and not is_linear:
            thresholds += max(_turns(rule.teacher), 0 if is_known else 1)
        roots = _turns(rule.student) + 1 + (K > 1) + (K > 3) if has_bends else 0
        if roots and may_jump and not rule.classify:  # The label may jump back past a level.
            roots += 1
        return Integrand(K, others, is_noisy, is_linear, kinks, thresholds, roots, may_jump)

    is_noisy = not rule.is_plain and ("noise_std" in varied or not _is_zero(rule.noise_std))
    learning = integrand(is_noisy, bool(bends)) if drives else None
    if learning and has_jump(rule.loss, digest):
        learning = replace(learning, has_sharp_bends=True)
    if learning and is_noisy and bends and not (rule.classify or learning.is_linear):
        is_fixed = not digest or not ("loss" in varied or is_traced(rule.loss))
        if is_fixed and is_made_of_parabolas(rule.loss, digest, bends):
            is_round = "noise_std" not in varied and _is_at_least(rule.noise_std, _ROUNDING_NOISE)
            learning = replace(integrand(False, not is_round), is_smoothed=True)
    # On a flat piece the output may tie with a level, and a tie is broken towards one side.
    may_be_even = not (has_biases or inputs._shape_of_clouds or kinks)
    if learning and may_be_even and is_symmetric(rule, digest, varied):
        learning = replace(learning, is_even=True)
    testing = integrand(False, rule.classify)
    if rule.classify:  # The count of errors jumps only where the output or the label does.
        testing = replace(testing, kinks=0)
    if learning:
        testing = _matched(testing, learning, rule, inputs)
    return LinePlan(learning, testing, bends, digest)


def _matched(testing: Integrand, learning: Integrand, rule: Rule, inputs: Inputs) -> Integrand:
    """With so many lines that ε_g is about as accurate as the run, whose resolution it shares."""
    if not rule.classify:
        is_easier = learning.dim > 3 and (learning.roots or learning.has_kinks)
        return replace(testing, is_even=learning.is_even, crowding=1 / 4 if is_easier else 1)
    # Kinked units put the border between the classes together from planes, some along the lines.
    is_harder = inputs._is_labelled and learning.has_kinks and not learning.roots
    return replace(testing, crowding=8 if is_harder and learning.dim > 3 else 1)


def _is_at_least(rate: Any, least: float) -> bool:
    known = None if callable(rate) else concrete(rate)
    return known is not None and bool(known >= least)


def _is_zero(rate: Any) -> bool:
    return not (callable(rate) or is_traced(rate) or concrete(rate))


@cached_by_value
def _turns(g: AbstractActivation) -> int:
    """How often it turns from rising to falling or back. 1 if that cannot be seen."""
    samples = sample(g, _POINTS)
    if samples is None:
        return 1
    with np.errstate(invalid="ignore"):  # Far out it may overflow.
        rises = np.diff(samples[0])  # Unlike its slope, these show a jump.
        signs = np.sign(rises[np.abs(rises) > 64 * epsilon() * (1 + np.abs(samples[0][1:]))])
    return min(int(np.count_nonzero(np.diff(signs))), _MOST_TURNS)


@cached_by_value
def _may_jump(g: AbstractActivation) -> bool:
    if is_traced(g):
        return len(g.kinks) > 0
    with jax.ensure_compile_time_eval():
        return bool(np.any(g._jumps()))


@cached_by_value
def _has_linear_sign(teacher: tuple[AbstractActivation, Any]) -> bool:
    """Whether clean is positive just where Σ_n u_n y_n is, however near to zero that comes.

    It holds for one unit that keeps the sign, and for two odd, increasing ones of equal weight.
    """
    g, u = teacher
    if len(u) > 2 or not np.any(u):
        return False
    along = np.asarray(u, float) / np.linalg.norm(u)
    distances = np.append(_POINTS, epsilon() ** 0.5 * np.resize([-1, 1], 64))

    def clean(width: float) -> np.ndarray:
        y = np.random.default_rng(0).uniform(-width, width, (len(distances), len(u)))
        samples = sample(g, y + np.outer(distances - y @ along, along))
        assert samples is not None
        return samples[0] @ np.asarray(u)

    # Far out, two units that saturate cancel to rounding.
    holds_far_out = np.all(clean(50) * np.sign(distances) > -(epsilon() ** 0.75))
    return bool(holds_far_out and np.array_equal(clean(2) > 0, distances > 0))


@dataclass(frozen=True)
class LineRequest(Request):
    """Its resolutions are powers of two, and each is checked against half of itself."""

    def _first_detail(self, variance: float | None, scheme: Scheme) -> int:
        return 0

    def first_scheme(
        self, variance: float | None, traced: bool = False, amplification: float = 2
    ) -> Scheme:
        scheme = super().first_scheme(variance, traced, amplification)
        if self.resolution or not traced:
            return scheme
        return replace(scheme, resolution=self.lines.affordable(2 * scheme.resolution))

    def _resolution_for(self, variance: float | None) -> int:
        """A second try costs a compilation, so this is where most problems of a kind end."""
        integrand = self.lines.learning
        ruling = integrand.ruling(USUAL_RESOLUTION)
        is_hard = ruling.dim > 2 or (
            ruling.dim == 2 and integrand.has_kinks and not integrand.has_vertices
        )
        needed = USUAL_RESOLUTION
        if is_hard and self.promise < 1e-5:
            needed *= 8 if ruling.has_lines else 2
        elif is_hard and self.promise < ROUGH and ruling.has_lines:
            needed *= 2
        return max(self.lines.affordable(needed), accuracy.DEFAULT_RESOLUTION if self.terms else 0)

    def _next_resolution(self, tried: Scheme, errors: Errors) -> int:
        if self.resolution or not errors.pairs > self.promise:
            return tried.resolution
        excess = 1.5 * errors.pairs / self.promise
        doublings = math.ceil(min(math.log(excess, _GAIN), _MOST_DOUBLINGS))
        return max(self.lines.affordable(tried.resolution << doublings), tried.resolution)

    def likely_cause(self, tried: Scheme, errors: Errors) -> str:
        failure = accuracy.fault_of_activations(self.activations, float(errors.variance))
        if failure:
            return failure
        remedy = f"accept less with method='lattice:{10 * self.promise:g}'"
        if tried.resolution < accuracy.MAX_RESOLUTION:
            remedy = f"raise `resolution` above {tried.resolution}, or {remedy}"
        return f"Averages over all fields converge slowly at large norms and at corners: {remedy}."
