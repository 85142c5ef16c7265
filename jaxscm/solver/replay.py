"""Reverse mode: going back over the steps that a run has kept, one at a time.

The gradient is that of those very steps, whose lengths the forward run chose with a slope in view.
The controller and the rejected steps play no part, so neither is compiled a second time, and a
trial step that overflowed can leave no NaN.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, PyTree

from jaxscm._core.internals import while_loop
from jaxscm._core.precision import Scalar
from jaxscm._core.settings import with_default_settings
from jaxscm.flow.base import Y
from jaxscm.solver.loop import Footing, Loop, Position
from jaxscm.solver.options import Phase
from jaxscm.solver.tape import Count, Tape

Flat = Float[Array, " size"]  # A `Footing`, which begins with t and y.
Step = dict[str, Array]  # The arguments of its interpolation.


class _Ending(NamedTuple):
    """The parts of the last position on which the results depend."""

    t: Scalar
    y: Y
    saved: Float[Array, "time *saved"]
    last_steps: dict[Phase, Step | None]


class _WayBack(NamedTuple):
    """All but the first three are gradients."""

    tape: Any
    steps_left: Count
    outputs_left: Count
    footing: Flat
    last_step: Step | None
    times: Float[Array, " time"]
    loop: Loop


def replayed(loops: list[Loop], first: Position, last: Position) -> Position:
    """`last`, which a taped run has reached, with its derivatives for reverse mode."""
    t, y, saved, last_steps = _ending((loops, first.t, first.y), jax.lax.stop_gradient(first), last)
    own = {phase: part._replace(last_step=last_steps[phase]) for phase, part in last.own.items()}
    return last._replace(t=t, y=y, outputs=last.outputs._replace(saved=saved), own=own)


@eqx.filter_custom_vjp
def _ending(inputs: PyTree, first: Position, last: Position) -> _Ending:
    last_steps = {phase: part.last_step for phase, part in last.own.items()}
    return _Ending(last.t, last.y, last.outputs.saved, last_steps)


@_ending.def_fwd
def _keep_nothing(perturbed: PyTree, *arguments: Any) -> tuple[_Ending, None]:
    return _ending.fn(*arguments), None


@_ending.def_bwd
@with_default_settings
def _gradients(
    _: None, given: _Ending, perturbed: PyTree, inputs: PyTree, first: Position, last: Position
) -> PyTree:
    t, y, saved, last_steps = jax.tree.map(
        lambda x, weight: jnp.zeros_like(x) if weight is None else weight,
        _ending.fn(inputs, first, last),
        given,
    )
    point, unravel = ravel_pytree((t, y))
    outputs_left = last.outputs.filled
    by_loop: list[Loop] = []
    for loop, moves in reversed([*zip(inputs[0], perturbed[0], strict=True)]):
        moving, fixed = eqx.partition(loop, moves)
        tape = last.tapes[loop.phase]
        blank, unflattened = ravel_pytree(loop.footing(first))
        back = _WayBack(
            tape,
            steps_left=tape.kept,
            outputs_left=outputs_left,
            footing=jnp.zeros_like(blank).at[: len(point)].set(point),
            last_step=_only_if(loop.has_passed_target(last), last_steps[loop.phase]),
            times=jnp.zeros_like(loop.times),
            loop=jax.tree.map(jnp.zeros_like, moving),
        )
        back = _through_phase(moving, fixed, unflattened, saved, back)
        point = back.footing[: len(point)]
        outputs_left = back.outputs_left
        found = back.loop
        if moves.times:
            found = eqx.tree_at(lambda x: x.times, found, back.times)
        by_loop.insert(0, found)
    return eqx.filter((by_loop, *unravel(point)), perturbed, is_leaf=lambda x: x is None)


def _only_if(condition: Bool[Array, ""] | bool, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(condition, x, 0), tree)


def _through_phase(
    moving: Loop, fixed: Loop, unflattened: Any, weights: Array, back: _WayBack
) -> _WayBack:
    """`weights` are those of the saved outputs."""
    loop = eqx.combine(moving, fixed)

    def one_step(back: _WayBack) -> _WayBack:
        """Goes back over the last step that is left, or else towards it from a stored one."""
        tape: Tape = back.tape
        number, before = tape.latest(back.steps_left - 1)
        end = tape.ends[number]
        crosses = tape.crossings[number]

        def again(before: Flat, moving: Loop) -> tuple[Flat, Step]:
            after, step = eqx.combine(moving, fixed).again(unflattened(before), end, crosses)
            return ravel_pytree(after)[0], step

        (after, step), pull_back = jax.vjp(again, before, moving)

        def passed(back: _WayBack) -> _WayBack:
            back, by_step = _through_outputs(loop, step, unflattened(before), weights, back)
            footing, by_loop = pull_back((back.footing, by_step))
            return back._replace(
                steps_left=back.steps_left - 1,
                footing=footing,
                last_step=_only_if(False, back.last_step),
                loop=jax.tree.map(jnp.add, back.loop, by_loop),
            )

        is_last = number == back.steps_left - 1
        back = jax.lax.cond(is_last, passed, lambda back: back, back._replace(tape=None))
        return back._replace(tape=tape.storing(number + 1, after))

    return while_loop(
        lambda back: back.steps_left > 0,
        one_step,
        back,
        kind="lax",
        buffers=lambda back: back.tape.buffers(),
    )


def _through_outputs(
    loop: Loop, step: Step, before: Footing, weights: Array, back: _WayBack
) -> tuple[_WayBack, Step]:
    """Past the output times that this step covers. Also gives the gradient by the step."""

    def one_output(carried: tuple[Count, Array, Step]) -> tuple[Count, Array, Step]:
        left, by_times, by_step = carried
        n = left - 1
        more, by_time = jax.vjp(loop.output, step, loop.times[n])[1](weights[n])
        return n, by_times.at[n].set(by_time), jax.tree.map(jnp.add, by_step, more)

    by_step = back.last_step or jax.tree.map(jnp.zeros_like, step)
    left, by_times, by_step = jax.lax.while_loop(
        lambda carried: carried[0] > before.filled,
        one_output,
        (back.outputs_left, back.times, by_step),
    )
    return back._replace(outputs_left=left, times=by_times), by_step
