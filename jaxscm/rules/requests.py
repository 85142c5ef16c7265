"""Whether a rule is averaged along lines, to what promise, and how finely to try next."""

import math
from dataclasses import dataclass, replace

from jaxscm._core.precision import by_precision
from jaxscm.averages import Errors, Request, Scheme, accuracy
from jaxscm.averages.quartic.choice import Lattice, Method
from jaxscm.inputs.base import Inputs
from jaxscm.rules.losses import squared
from jaxscm.rules.plan import USUAL_RESOLUTION
from jaxscm.rules.planning import count_kinks
from jaxscm.rules.rule import Rule

MAX_FIELDS = 6
MAX_ROUGH_FIELDS = 64
ROUGH = 1e-3  # The least tolerance for more than `MAX_FIELDS`.
_GAIN = 3  # By which a doubling of the resolution lowers the error, where it converges slowly.
_MOST_DOUBLINGS = 3  # In one go. A large error says little of how fast it will fall.


def needs_lines(
    rule: Rule, inputs: Inputs, shape: tuple[int, int], method: Method | None, order: int | None
) -> bool:
    """False if pairs serve: where ψ is a sum over the units, and their series are accurate."""
    if type(rule.loss) is not squared or rule.takes_sign:
        return True
    if rule.classify and not inputs._is_labelled:
        return True
    if not inputs._shape_of_clouds:
        return False
    if method is not None or order is not None:
        return isinstance(method, Lattice)
    # One unit is promised six digits, which the series of a shifted kink cannot give.
    is_small = shape[0] == 1 and count_fields(inputs, shape) <= MAX_FIELDS
    return is_small and count_kinks(rule, inputs) > 0


def count_fields(inputs: Inputs, shape: tuple[int, int]) -> int:
    return shape[0] if inputs._is_labelled else sum(shape)


def _require_at_most(limit: int, inputs: Inputs, shape: tuple[int, int], purpose: str) -> None:
    if (fields := count_fields(inputs, shape)) > limit:
        width = "K" if inputs._is_labelled else "K + M"
        raise ValueError(f"{width} = {fields} is past the limit of {limit} for {purpose}.")


def as_lattice(
    method: Method | None, order: int | None, rule: Rule, inputs: Inputs, shape: tuple[int, int]
) -> Lattice:
    """With its tolerance filled in, if it can run at this width."""
    what = f"the loss {rule.loss!r}"
    if type(rule.loss) is squared:
        what = "classify=True" if rule.classify else "Lattice"
    if rule.takes_sign:
        what = "sign descent"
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


def require_countable(inputs: Inputs, shape: tuple[int, int]) -> None:
    _require_at_most(MAX_ROUGH_FIELDS, inputs, shape, "counting errors")


def promise_for(K: int) -> float:
    return by_precision(float64=1e-6 if K == 1 else 1e-4, float32=1e-2)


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

    @property
    def highest_resolution(self) -> int:
        """A term may ask for pairs, which keep the usual limit."""
        return accuracy.MAX_RESOLUTION if self.terms else self.lines.highest_resolution

    def _next_resolution(self, tried: Scheme, errors: Errors) -> int:
        last = tried.resolution
        if self.resolution or not errors.pairs > self.promise:
            return last
        excess = errors.pairs / self.promise
        if last < accuracy.MAX_RESOLUTION:
            doublings = math.ceil(min(math.log(1.5 * excess, _GAIN), _MOST_DOUBLINGS))
            return max(self.lines.affordable(min(last << doublings, accuracy.MAX_RESOLUTION)), last)
        # A further try takes minutes. It is made if a gain of two from each doubling would do.
        highest = self.lines.affordable(self.highest_resolution)
        return highest if excess * last <= highest else last

    def likely_cause(self, tried: Scheme, errors: Errors) -> str:
        failure = accuracy.fault_of_activations(self.activations, float(errors.variance))
        if failure:
            return failure
        remedy = f"accept less with method='lattice:{10 * self.promise:g}'"
        if tried.resolution < self.highest_resolution:
            remedy = f"raise `resolution` above {tried.resolution}, or {remedy}"
        return f"Averages over all fields converge slowly at large norms and at corners: {remedy}."
