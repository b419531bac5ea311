import pyarrow as pa

from fastpoi.data.text import spreadsheet_text, terminal_text


def test_formulas_are_guarded_and_ordinary_cells_untouched():
    formulas = ["=1+1", "+A1", "-1+2", "@SUM(A1)", " =A1", "\tx", "-1\n=A1"]
    ordinary = ["007", "-74.01", "+5", "-1e-3", "a=b", "Café", ""]
    expected = ["'" + cell for cell in formulas] + ordinary
    assert [spreadsheet_text(cell) for cell in formulas + ordinary] == expected
    assert spreadsheet_text(pa.array([*formulas, *ordinary, None])).to_pylist() == [*expected, None]


def test_control_characters_are_spelled_out():
    assert terminal_text("\x1b[2JCafé 凯\n\x9b\u202e") == r"\x1b[2JCafé 凯\n\x9b\u202e"


def test_a_report_carries_no_control_characters(read):
    _, report = read("user,poi,time,lat,lon,\x1b[2Jkind\nu,p,1709280000,1,2,x\n", category_column="6")
    assert r"category = '\x1b[2Jkind'" in report.lines()[1]
