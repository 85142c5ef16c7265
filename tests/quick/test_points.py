"""A table's file is read as it was meant, or an error names the line."""

import io

import numpy as np
import pandas as pd
import pytest

from jaxscm.activations.points import read_points

X = np.arange(-20, 21) / 5
Y = np.tanh(X).round(5)
ROWS = [[f"{x:.2f}", f"{y:.5f}"] for x, y in zip(X, Y, strict=True)]
SWAPPED = [row[::-1] for row in ROWS]
NUMBERED = [[str(n), *row] for n, row in enumerate(ROWS)]


def joined(separator=",", mark=".", rows=ROWS):
    return "\n".join(separator.join(cell.replace(".", mark) for cell in row) for row in rows)


def negatives(form, separator=","):
    written = [[form.format(x[1:]) if x[0] == "-" else x for x in row] for row in ROWS]
    return joined(separator, rows=written)


def by_numpy(*columns, **options):
    np.savetxt(text := io.StringIO(), np.transpose(columns), **options)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(text, columns=None, encoding="utf-8"):
        (tmp_path / "a.csv").write_bytes(text.encode(encoding))
        return read_points(tmp_path / "a.csv", columns)

    return read


SAME = {
    "no heading": joined(),
    "semicolons": "U (V);I (µA)\r\n" + joined(";", ",").replace("\n", "\r\n"),
    "old Mac": "x,g\r" + joined().replace("\n", "\r"),
    "tabs": "\ufeffx\tg\n" + joined("\t"),
    "spaces": "# x g\n  " + joined("   "),
    "quoted": joined(mark=",", rows=[[f'"{cell}"' for cell in row] for row in ROWS]),
    "empty rows": "x,g\n,\n" + joined().replace("\n", "\n\n", 3) + "\n,\n",
    "titles": "Device 7, May\n2024-03-01 12:00\n3 March\nTemperature,25\n\nV1,I2\n" + joined(),
    "Excel's hint": "sep=;\nx;g\n" + joined(";"),
    "comments": '# 5" wafer, 2 runs\n' + joined().replace("\n", "\n# -9,9\n", 2),
    "minus signs": negatives("−{}"),
    "en dashes": "voltage,current\n" + negatives("–{}"),
    "empty columns": joined(rows=[["", *row, ""] for row in ROWS]),
    "swapped": "g,x\n" + joined(rows=SWAPPED),
    "swapped, with units": "y (mA),x (V)\n" + joined(rows=SWAPPED),
    "swapped, with spaces": "y (mA) x (V)\n" + joined(" ", rows=SWAPPED),
    "swapped, over units": "output,input\nmA,V\n" + joined(rows=SWAPPED),
    "swapped, on two lines": '"g(x)\n(mA)","x\n(V)"\n' + joined(rows=SWAPPED),
    "swapped, in capitals": "#Y,X\n" + joined(rows=SWAPPED),
    "swapped, by MATLAB": "% y x\n" + joined(" ", rows=SWAPPED),
    "savetxt": by_numpy(Y, X, delimiter=",", header="Device 7\ny,x", footer="end"),
    "savetxt with commas above": by_numpy(Y, X, header="y, x"),
    "savetxt with spaces above": by_numpy(Y, X, delimiter=";", header="y x"),
    "pandas": pd.DataFrame({"y": Y, "x": X}).to_csv(index=False, sep=";", decimal=","),
}


@pytest.mark.parametrize("name", SAME)
def test_a_table_as_people_save_it(name, read):
    found = read(SAME[name], encoding="cp1252" if name == "semicolons" else "utf-8")
    np.testing.assert_array_equal(found, [X, Y])


NAMED = {
    "savetxt": by_numpy(0 * X, X, Y, delimiter=",", header="time,vin,iout"),
    "savetxt with spaces": by_numpy(0 * X, X, Y, header="time vin iout\nmeasured in May"),
    "pandas": pd.DataFrame({"vin": X, "iout": Y}).to_csv(),
    "a column named #": "#,vin,iout\n" + joined(rows=NUMBERED),
    "units": "n;Vin;Iout\n;V;mA\n" + joined(";", rows=NUMBERED),
    "labels": "run,vin,iout\n" + joined(rows=[["A", *row] for row in ROWS]),
    "some notes": "vin,iout,note\n" + joined().replace("\n", ",check\n", 3),
    "times": "at,vin,iout\n" + joined(rows=[["2024-03-01 12:00:00", *row] for row in ROWS]),
}


@pytest.mark.parametrize("name", NAMED)
def test_columns_are_found_by_name(name, read):
    np.testing.assert_array_equal(read(NAMED[name], ["vin", "iout"]), [X, Y])


FORMS = "({})", "{}-", "-{} V", "-${}", "minus {}", "np.float64(-{})", "~{}", "\ufffd{}", "<-{}"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("heading", ["", "x,g\n"])
def test_no_leading_row_is_taken_for_a_title(form, separator, heading, read):
    with pytest.raises(ValueError, match=r"Line \d"):
        read(heading.replace(",", separator) + negatives(form, separator))


REFUSED = {
    "Line 3 has 'NaN'": "x,g\n0,0\n1,NaN\n2,1\n3,1\n4,1",
    "Line 2 has nothing": "0,0\n1,\n2,1\n3,1\n4,1",
    "Line 1 has 'O.5'": "O.5,0\n" + joined(),
    "Line 1 has 'l.5'": "l.5,O.3\n" + joined(),
    "Line 2 has 'n/a'": "x,g\n-5,n/a\n" + joined(),
    "Line 2 has '-5 V'": "x,g\n-5 V,overload\n" + joined(),
    "Line 2 has '#N/A'": "x,g\n#N/A,-1\n" + joined(),
    "Line 1 has '-5;-1'": "-5;-1\n" + joined(),
    "Line 43 has 'x'": f"x,g\n{joined()}\nx,g\n{joined()}",
    "has '#DIV/0!'": joined() + "\n#DIV/0!,3",
    "has 'total'": joined() + "\ntotal,3",
    "Line 1 opens a quote": '"Device 7\n' + joined().replace("\n0.00", '"\n0.00'),
    "Only one column": "1\n2\n3\n4",
    "one column with decimal commas": joined(",", ",", [row[:1] for row in ROWS]),
    "4 columns.*semicolons": joined(",", ","),
    "3 columns.*columns": joined(rows=NUMBERED),
    "decimals or thousands": "1\t1,000\n2\t2,000\n3\t2,500\n4\t900",
    "heading or a point": pd.DataFrame(np.c_[X, Y]).to_csv(index=False),
    "Line 1 may be a heading": pd.DataFrame(np.c_[X + 5, Y]).to_csv(index=False),
    "comment in line 1 may say": "# against x\n" + joined(" "),
    "Line 1 may say that x is the second": "y,voltage\n" + joined(rows=SWAPPED),
    "UTF-16": "\0".join(joined()),
    "No row holds numbers": "",
    "past the limit of 20 MiB": "0,0\n" * (5 * 2**20 + 1),
    "past the limit of 100,000": "0,0\n" * 300_000,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_table_that_could_be_misread_is_refused(message, read):
    with pytest.raises(ValueError, match=message):
        read(REFUSED[message])


MISTAKEN = {
    "Line 1 does not name each": '"vin" "iout"\n' + joined(" ", rows=NUMBERED),  # As R writes it.
    "does not name each of the table's 4": "vin,iout\n" + joined(",", ","),
    "does not name each of the table's 3": "my time vin iout\n" + joined(" ", rows=NUMBERED),
    "names 2 columns 'vin'": "vin,vin,iout\n" + joined(rows=NUMBERED),
    "Line 2 shows 3 columns": "vin iout T n\n-5   20 1\n"
    + joined(" ", rows=[[*row, "20", "1"] for row in ROWS]),
    "No heading names": joined(),
}


@pytest.mark.parametrize("message", MISTAKEN)
def test_no_column_is_taken_for_another(message, read):
    with pytest.raises(ValueError, match=message):
        read(MISTAKEN[message], ["vin", "iout"])


def test_the_advice_on_a_first_point_that_looks_like_a_heading_works(read):
    text = "0,1\n" + joined()
    assert read("x,y\n" + text)[1] == [1, *Y]
    assert read("0,1\n0.1,0.9\n0.2,0.82\n0.3,0.74")[0] == [0, 0.1, 0.2, 0.3]
