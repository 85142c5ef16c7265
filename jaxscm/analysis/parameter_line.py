"""The values that a branch is followed along, as places s from 0 to 1 on one straight line."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxscm._core.inputs import as_floats, nominal_size, require_finite
from jaxscm.model import Scenario, State, declared
from jaxscm.model.paths import differentiated, with_numbers

MAX_VALUES = 10_000


class ParameterLine(NamedTuple):
    path: str
    values: Float[np.ndarray, "values ..."]

    @classmethod
    def of(cls, over: object) -> "ParameterLine":
        if not (isinstance(over, Mapping) and [*map(type, over)] == [str]):
            raise ValueError(
                'over must name one parameter and its values, as in {"eta": [0.5, 1, 1.5]}; for a '
                "second parameter, call branch in a loop."
            )
        [(path, given)] = over.items()
        role = f"The values of {path}"
        count = nominal_size(given) if isinstance(given, range) else np.shape(given)[:1]
        if not count or not 2 <= np.prod(count) <= MAX_VALUES:
            raise ValueError(f"{role} must be a list of 2 to {MAX_VALUES:,} numbers.")
        require_finite(role, as_floats(role, given, None))
        line = cls(path, np.asarray(given, float))
        if not (line._span.any() and np.all(np.diff(line.places) > 0)):
            raise ValueError(f"{role} must all rise or all fall; sort them, and repeat none.")
        if not all(map(line.holds, line.values)):
            raise ValueError(f"{role} must lie on one straight line, as those of np.linspace do.")
        return line

    @property
    def _span(self) -> Float[np.ndarray, "..."]:
        return self.values[-1] - self.values[0]

    @property
    def places(self) -> Float[np.ndarray, " values"]:
        return np.array([self.place_of(value) for value in self.values])

    def place_of(self, value: Any) -> float:
        return float(np.sum((value - self.values[0]) * self._span) / np.sum(self._span**2))

    def value_at(self, place: float) -> Float[np.ndarray, "..."]:
        return self.values[0] + place * self._span

    def holds(self, value: Any) -> bool:
        """Whether it lies between the first and the last value."""
        if np.shape(value) != self._span.shape or not 0 <= (place := self.place_of(value)) <= 1:
            return False
        return np.abs(self.value_at(place) - value).max() <= 1e-6 * np.abs(self._span).max()

    def own_value(self, scenario: Scenario, guess: State) -> Any:
        """None if the problem has no such number yet, as where a rate is a schedule."""
        field = declared(Scenario).get(self.path)
        if field is not None and field.kind in ("rate", "array"):
            if self.path == "teacher_v":
                return np.asarray(scenario._teacher_weights())
            own = getattr(scenario, self.path)
            is_number = not (own is None or callable(own) or isinstance(own, tuple))
            return np.asarray(own) if is_number else None
        if field is not None and field.kind == "flag":
            raise ValueError(f"{self.path} is on or off, and a branch needs a number to follow.")
        found = differentiated(scenario, guess, [self.path])
        if self.path not in found:
            raise ValueError(f"{self.path} is no single parameter; name one, such as {min(found)}.")
        if found[self.path].shape != self._span.shape:
            raise ValueError(f"Each value of {self.path} must have shape {found[self.path].shape}.")
        return np.asarray(found[self.path])

    def problem_at(self, scenario: Scenario, guess: State, place: float) -> tuple[Scenario, State]:
        value = self.value_at(place)
        if self.path in declared(Scenario):
            return scenario.replace(**{self.path: value}), guess
        return with_numbers(scenario, guess, {self.path: as_floats(self.path, value, None)})
