"""The library's messages advise Python. Here that advice is put as flags and TOML."""

import re

_TRANSLATIONS = {
    r"pass throw=False": "pass --no-throw",
    r"; to batch, use jax\.vmap": "; for many values, use `jaxscm sweep`",
    r"must be True or False": "must be true or false, without quotes",
    r"To vary them together, sweep a tuple .*": "To vary them together, give each in [[points]].",
    r"give Sobol more of them": "ask for more, as in --method sobol:32768",
    r"a PairSeries of an order above (\d+)": r"--method pair-series:order=N with N above \1",
    r"use Sobol": "use --method sobol",
    r"method='(lattice:[^']*)'": r"--method \1",
    r", or an instance of a jaxscm\.Loss": "",
    r"(give|needs) classify=True": r"\1 --classify",
    r"\bPairSeries\b": "pair-series",
    r"\bClosedForm\b": "closed-form",
    r"an object from jaxscm\.methods or None": 'a text such as "pair-series"',
    r" or a JAX function": " or a saved activation",
    r"must be a jaxscm\.Spectrum or Clusters": "must be a list of eigenvalues, a table or a text",
    r"choose them with `columns`": 'choose them in a file, as {table = "...", columns = [0, 1]}',
    r"(use|try|see) equilibrium\.minimize(?! in)": r"\1 equilibrium.minimize in Python",
    r"; T = \[\[1\]\] stands for any common width": "",
    r"or use solve,": "or use `jaxscm solve`,",
    r"a function or a saved": "a saved",
    r", or use jax\.grad, [^.]*": "",
    r" For the numbers in your own function, .*": "",
    r", or open this one with jaxscm\.load": "",
    r", or a start with alpha=0": "",
    r"`(store|keep|target|until|resolution|wrt)`": r"--\1",
    r"simulate\(\.\.\., space='overlaps'\)": "`jaxscm simulate --space overlaps`",
    r"space='(overlaps|weights)'": r"--space \1",
    r"inputs='binary'": "--inputs binary",
    r"; use simulate\.": "; use `jaxscm simulate`.",
    r"small_eta=True; leave it out": "small_eta; pass --no-small-eta",
    r"raise max_steps": "raise --max-steps",
}


def for_the_command_line(message: object) -> str:
    line = " ".join(str(message).split())
    for python, command in _TRANSLATIONS.items():
        line = re.sub(python, command, line)
    return line
