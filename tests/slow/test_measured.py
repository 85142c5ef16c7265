"""Activations from tables."""

import jax
import numpy as np
import pytest
from cases import DATA, gap

import jaxscm as scm
from jaxscm.activations import from_table
from jaxscm.cli import main, problem
from jaxscm.cli.config import parse

X = np.linspace(-4, 4, 200)
SAMPLE = DATA / "device.csv"
START = scm.State([[0.3, 0.05], [0.05, 0.45]], [[0.12, -0.03], [0.02, 0.09]])


def noisy_tanh(seed=0, **options):
    return from_table(X, np.tanh(X) + np.random.default_rng(seed).normal(0, 0.01, 200), **options)


def mean_square_slope(g):
    z, weights = np.polynomial.hermite_e.hermegauss(150)
    return weights @ jax.jvp(lambda x: g(x), [z], [np.ones(150)])[1] ** 2 / weights.sum()


def test_a_noisy_tanh_learns_as_tanh_does():
    tanh = scm.Scenario("tanh", "tanh", np.eye(2), eta=0.5)
    alpha = np.linspace(0, 200, 101)
    expected = scm.solve(tanh, START, alpha)
    for g in map(noisy_tanh, range(10)):
        assert g.residual == pytest.approx(0.01, rel=0.2)
        assert mean_square_slope(g) / mean_square_slope(tanh.student) == pytest.approx(1, abs=0.02)
        found = scm.solve(tanh.replace(student=g, teacher=g), START, alpha)
        np.testing.assert_allclose(found.eps_g, expected.eps_g, rtol=0, atol=1e-2)


def test_tails_an_offset_range_and_few_points():
    x, far = np.linspace(1, 3, 50), np.array([-5, 2.2, 9])
    flat, linear = (from_table(x, 2 * x, tails=tails) for tails in ("flat", "linear"))
    np.testing.assert_allclose(flat(far), [2, 4.4, 6], atol=1e-6)
    np.testing.assert_allclose(linear(far), 2 * far, atol=1e-6)
    assert "linear tails" in repr(linear)
    assert from_table([0, 1, 2, 3], [0, 1, 4, 9], tails="linear").residual < 1e-3
    assert noisy_tanh(smoothing=1.0).residual > 0.05 > 0.01 > noisy_tanh(smoothing=0.03).residual


def test_a_field_beyond_the_table_and_a_stray_point_give_warnings():
    g = from_table(X / 2, np.tanh(X / 2), tails="linear")
    narrow = scm.Scenario(g, "erf", [[1]], small_eta=True)
    start = scm.State([[0.1]], [[0.1]])
    scm.solve(narrow, start, [0.1])
    with pytest.warns(scm.AccuracyWarning, match="beyond the table .* -2 to 2, .* linear tails"):
        scm.solve(narrow.replace(T=[[3]]), start, [50])
    with pytest.warns(UserWarning, match="at x = 4 is .* off the fit"):
        from_table([*X, 4], [*np.tanh(X), 0.1])


ROWS = [line.split(",") for line in SAMPLE.read_text().splitlines()[1:]]


def joined(separator=",", mark=".", rows=ROWS):
    return "\n".join(separator.join(cell.replace(".", mark) for cell in row) for row in rows)


SAME = {
    "no header": joined(),
    "semicolons": "U (V);I (µA)\r\n" + joined(";", ",").replace("\n", "\r\n"),
    "tabs": "\ufeffx\tg\n" + joined("\t"),
    "spaces": "# x g\n  " + joined("   "),
    "quoted": joined(mark=",", rows=[[f'"{cell}"' for cell in row] for row in ROWS]),
    "title and empty rows": "Device 7, May\n\nx,g\n,\n"
    + joined().replace("\n", "\n\n", 3)
    + "\n,\n",
    "unsorted": joined(rows=ROWS[1::2] + ROWS[::2]),
    "repeated": joined(rows=ROWS * 2),
    "swapped": "g,x\n" + joined(rows=[row[::-1] for row in ROWS]),
    "minus signs": joined().replace("-", "−"),
    "empty column": joined(rows=[["", *row, ""] for row in ROWS]),
}


@pytest.mark.parametrize("name", SAME)
def test_a_table_as_people_save_it(name, tmp_path):
    encoding = "cp1252" if name == "semicolons" else "utf-8"
    (tmp_path / "a.csv").write_bytes(SAME[name].encode(encoding))
    expected = from_table(*np.array(ROWS, float).T).values
    np.testing.assert_allclose(from_table(tmp_path / "a.csv").values, expected, atol=1e-9)


REFUSED = {
    "Line 3 has 'NaN'": "x,g\n0,0\n1,NaN\n2,1\n3,1\n4,1",
    "Line 2 has nothing": "0,0\n1,\n2,1\n3,1\n4,1",
    "Line 1 has 'O.5'": "O.5,0\n" + joined(),
    "has '#DIV/0!'": joined() + "\n#DIV/0!,3",
    "Only one column": "1\n2\n3\n4",
    "has 'total'": joined() + "\ntotal,3",
    "at least 4 points": "0,0\n1,1\n2,1\n2,3",
    "4 columns.*semicolons": joined(",", ","),
    "3 columns.*columns": joined(rows=[[str(n), *row] for n, row in enumerate(ROWS)]),
    "decimals or thousands": "1\t1,000\n2\t2,000\n3\t2,500\n4\t900",
    "heading or a point": "0,1\n" + joined(),
    "UTF-16": "\0".join(joined()),
    "No row holds numbers": "",
    "past the limit of 20 MiB": "0,0\n" * (5 * 2**20 + 1),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_table_that_could_be_misread_is_refused(message, tmp_path):
    (tmp_path / "a.csv").write_text(REFUSED[message], "utf-8")
    with pytest.raises(ValueError, match=message):
        from_table(tmp_path / "a.csv")


def test_it_saves_plots_and_has_derivatives(tmp_path):
    g = from_table(SAMPLE, columns=["x", 1], tails="linear")
    scm.save(tmp_path / "g.nc", g)
    assert scm.load(tmp_path / "g.nc") == g and g.name == "device"
    np.testing.assert_array_equal(scm.load(DATA / "formats" / "activation-v2-measured.nc").y, g.y)
    np.testing.assert_array_equal(scm.plot.activation(g).collections[0].get_offsets().T, [g.x, g.y])
    # g is linear in its values, which are all that an optimiser sees.
    [slope] = jax.tree.leaves(jax.grad(lambda g: g(0.7))(g))
    assert slope @ g.values == pytest.approx(float(g(0.7)))


def test_it_can_be_typed(tmp_path, capsys):
    student = f"{{table = '{SAMPLE}', smoothing = 0.3}}"
    text = f"[scenario]\nstudent = {student}\nteacher = '{SAMPLE}:linear'"
    scenario = problem.build(parse(text)).scenario
    assert scenario.student == from_table(SAMPLE, smoothing=0.3)
    assert scenario.teacher == from_table(SAMPLE, tails="linear")
    assert main(["solve", "--student", str(SAMPLE), "--out", str(SAMPLE)]) == 2
    flags = ["--small-eta", "--alpha", "1", "--out", str(tmp_path / "a.nc")]
    assert main(["solve", "--student", str(SAMPLE), *flags]) == 0
    assert "flat tails, residual 0.0" in capsys.readouterr().out
    curve = scm.load(tmp_path / "a.nc")
    assert gap(scm.solve(curve.scenario, curve.start, curve.alpha), curve) == 0
