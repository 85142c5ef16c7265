"""diffrax's loop in forward mode, with less overhead.

Launching a kernel takes longer than most operations of a small network. From JAX 0.12 on, XLA
merges a loop of them into one kernel by itself. JAX 0.10, the last for Python 3.11, does so for a
call that is marked, and the mark affects no other program.
"""

from typing import Any

import diffrax
import equinox as eqx
import jax
import jaxlib
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import get_opaque_trace_state
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxscm._batching import on_cpu
from jaxscm.activations.named import NamedActivation
from jaxscm.averages.methods import Scheme
from jaxscm.averages.quadrature import SplitQuadrature
from jaxscm.averages.quartic.by_planes import TwoSlopesTerm
from jaxscm.averages.quartic.erf import ErfTerm
from jaxscm.dynamics.scenario import Scenario
from jaxscm.schedules.custom import Schedule

# The mark is internal to XLA, so it is used only on the version that it was tested on.
_MARKS = jaxlib.__version__ == "0.10.2"
# A marked call cannot hold the library calls and scatters that XLA would otherwise emit.
_FOR_MARKS = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_experimental_ynn_fusion_type": "",
}
ONE_KERNEL_OPTIONS = _FOR_MARKS if _MARKS else None
with jax.ensure_compile_time_eval():
    _UNTRACED = get_opaque_trace_state()


def is_top_level() -> bool:
    """False inside `jit`, `vmap` and `grad`, even if nothing that we are given is traced."""
    return get_opaque_trace_state() == _UNTRACED


def fits_one_kernel(scenario: Scenario, scheme: Scheme, K: int, times: int) -> bool:
    """A user's own function may sort or call a library, and large operations need no merging."""
    f, g, M = scenario.student, scenario.teacher, len(scenario.T)
    return (
        on_cpu()
        and isinstance(f, NamedActivation)
        and isinstance(g, NamedActivation)
        and not isinstance(scenario.eta, Schedule)
        and not any(isinstance(scheme.method(f, h), SplitQuadrature) for h in (f, g))
        and isinstance(scheme.eta_term, ErfTerm | TwoSlopesTerm | None)
        and max(K, M) <= 6
        and max(scheme.resolution, scheme.room) <= 128
        and times <= 4096
    )


class Direct(diffrax.ForwardMode):
    """Leaves out diffrax's run-time checks of the output times, which have been checked before.

    Those checks call back to the host, and a program with a callback cannot be cached on disk.
    """

    times: Float[Array, " time"]
    one_kernel: bool = eqx.field(static=True)

    def loop(self, **inputs: Any) -> Any:
        inputs["saveat"] = eqx.tree_at(lambda at: at.subs[0].ts, inputs["saveat"], self.times)
        if not (self.one_kernel and _MARKS):
            return diffrax.ForwardMode().loop(**inputs)
        arrays, rest = eqx.partition(inputs, eqx.is_array)
        # XLA aborts on a marked call that leaves an argument unused, so there is only one.
        flat, unravel = ravel_pytree(arrays)

        @eqx.filter_jit
        def run(flat: Float[Array, " n"]) -> Any:
            return diffrax.ForwardMode().loop(**eqx.combine(unravel(flat), rest))

        results, others = eqx.partition(run(flat), eqx.is_array)
        marked = set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
        return eqx.combine(marked, others)
