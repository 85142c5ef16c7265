"""Every kind of object is typed in the same way."""

import pytest

import jaxscm as scm
from jaxscm.activations.custom import as_activation
from jaxscm.averages import as_method
from jaxscm.cli.problem import from_text

SPELLINGS = [
    (as_activation, scm.activations.swish(0.5), ["swish:.5", "SiLU: 5e-1", "swish (Beta = 0.5,)"]),
    (as_activation, scm.activations.leaky_relu(), ["Leaky ReLU", "leaky-relu()", "\xa0leakyrelu "]),
    (
        as_activation,
        scm.activations.HermiteSeries([0, 1, -2]),
        ["hermite:0,1,-2", "hermite:coefficients=0, 1, -2", "HermiteSeries([0, +1, -2.])"],
    ),
    (
        as_method,
        scm.methods.PairSeries(32, 1e-6),
        ["pair-series:32,tolerance=1e-6", "PairSeries(tolerance=1E-6, order=32)"],
    ),
    (
        lambda text: from_text("eta", text),
        scm.schedules.piecewise_constant([50], [1, 0.2]),
        ["piecewise_constant(times=[50], values=[1, 0.2,])", "piecewise constant:50, values=1,.2"],
    ),
    (
        lambda text: from_text("inputs", text),
        scm.Spectrum([3, 0.5]),
        ["[3, 0.5]", "spectrum(\n  eigenvalues=[3,\n 0.5]\n)", "spectrum:3,0.5"],
    ),
]


@pytest.mark.parametrize(("read", "expected", "texts"), SPELLINGS)
def test_each_spelling_gives_the_same_object(read, expected, texts):
    for text in texts:
        assert repr(read(text)) == repr(expected), text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("swish:1,3", "Cannot read beta"),
        ("swish:", "Cannot read beta"),
        ("swish:1,beta=2", "beta is given twice"),
        ("swish(bta=2)", "Did you mean 'beta'"),
        ("swish(1.3", "Did you mean 'swish'"),
        ("hermite", "lacks an argument"),
        ("hermite:0,,1", "Cannot read coefficients"),
        ("hermite:" + "[" * 10_000, "Cannot read coefficients"),
    ],
    ids=lambda text: text[:20],
)
def test_text_that_could_be_misread_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        as_activation(text)
