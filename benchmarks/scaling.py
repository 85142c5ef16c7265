"""Time and memory for wide networks, and curves per second under `vmap`. GELU learns swish.

    python benchmarks/scaling.py

Run it on a CPU or a GPU. Memory is the peak of the whole process on the host.
"""

import jax
import numpy as np
from measure import first_and_warm, machine, peak_memory, print_table

import jaxscm as scm

ALPHA = np.linspace(0, 100, 11)


def width(K: int) -> list[str]:
    T = scm.isotropic_teacher(K)
    scenario, start = (
        scm.Scenario("gelu", "swish", T, small_eta=True),
        scm.random_start(K, T, dim=10**4, key=0),
    )
    curve, first, warm = first_and_warm(lambda: scm.solve(scenario, start, ALPHA))
    assert not curve.status
    peak = peak_memory()
    return [str(K), str(curve.steps), f"{first:.1f} s", f"{warm:.3g} s", f"{peak / 1e9:.2f} GB"]


def batch(size: int) -> list[str]:
    scenario = scm.Scenario("gelu", "swish", scm.graded_teacher(2), small_eta=True)
    keys = jax.random.split(jax.random.key(0), size)
    starts = jax.vmap(lambda key: scm.random_start(2, scenario.T, dim=10**4, norm=0.4, key=key))(
        keys
    )
    solve = jax.jit(jax.vmap(lambda start: scm.solve(scenario, start, ALPHA, resolution=48)))
    curves, first, warm = first_and_warm(lambda: solve(starts))
    assert not curves.status.any()
    return [f"{size:,}", f"{first:.1f} s", f"{warm:.3g} s", f"{size / warm:,.0f}"]


def main() -> None:
    print(machine(), end="\n\n")
    print_table(["K = M", "steps", "first call", "warm", "peak memory"], map(width, (2, 10, 100)))
    sizes = (1024,) if jax.default_backend() == "cpu" else (1024, 65_536)
    print_table(["curves", "first call", "warm", "curves per second"], map(batch, sizes))


if __name__ == "__main__":
    main()
