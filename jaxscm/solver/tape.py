"""What reverse mode keeps of a run: the end of every step, and the state before some of them.

Write a step's number with a few digits in some base. Its state goes to the row that counts the
number's trailing zeros, and to the column of its last other digit. The rows then hold the last few
steps, the last few round numbers, and so on. So going backwards, each state is computed again at
most once for each row, and in a run that is shorter than a row, never.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxscm._core.precision import Scalar

_MOST_NUMBERS = 2**25  # In all the states together.

Count = Int[Array, ""]


class Tape(NamedTuple):
    """Within a loop, its large arrays are `buffers`, which can only be indexed and written."""

    kept: Count  # How many steps.
    ends: Any
    crossings: Any  # Whether each step ends at a jump of the rates.
    numbers: Int[Array, "rows base"]  # Of the steps whose states are stored.
    states: Any

    @classmethod
    def empty(cls, max_steps: int, size: int, most_states: int | None) -> "Tape":
        """For states of this `size`, in as few rows as memory allows."""
        shapes = [(rows, math.ceil((max_steps + 1) ** (1 / rows))) for rows in range(2, 32)]
        room = max(most_states or _MOST_NUMBERS // size, min(map(math.prod, shapes)))
        shape = next(shape for shape in shapes if math.prod(shape) <= room)
        ends = jnp.zeros(max_steps)
        crossings = jnp.zeros(max_steps, bool)
        return cls(
            jnp.zeros((), int), ends, crossings, jnp.full(shape, -1), jnp.zeros((*shape, size))
        )

    def buffers(self) -> tuple[Any, ...]:
        return self.ends, self.crossings, self.states

    def after(
        self, state: Float[Array, " size"], end: Scalar, crosses: Any, is_kept: Array
    ) -> "Tape":
        """A step that was not kept is overwritten by the next."""
        return self.storing(self.kept, state)._replace(
            kept=self.kept + is_kept,
            ends=self.ends.at[self.kept].set(end),
            crossings=self.crossings.at[self.kept].set(crosses),
        )

    def storing(self, number: Count, state: Float[Array, " size"]) -> "Tape":
        rows, base = self.numbers.shape
        units = jnp.asarray(base ** np.arange(rows))
        row = jnp.sum(number % units[1:] == 0)
        place = row, number // units[row] % base
        numbers = self.numbers.at[place].set(number)
        return self._replace(numbers=numbers, states=self.states.at[place].set(state))

    def latest(self, wanted: Count) -> tuple[Count, Float[Array, " size"]]:
        """The stored step that comes last, up to this one, and the state before it."""
        usable = jnp.where(self.numbers <= wanted, self.numbers, -1)
        place = jnp.unravel_index(usable.argmax(), usable.shape)
        return usable[place], self.states[place]
