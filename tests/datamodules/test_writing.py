"""What `predict` takes as history, and how its output is written."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy.io import loadmat

from datamodules import FileData, InputError
from datamodules.atomic import replacing
from datamodules.readers.writing import FORMATS, check_output, write


@pytest.fixture
def source(tmp_path):
    def make(text, horizon=None, **options):
        (tmp_path / "in.csv").write_text(text.replace(" ", "\n") + "\n")
        data = FileData(str(tmp_path / "in.csv"), **{"time": "t", "states": "x"} | options)
        data.horizon = horizon
        return data

    return make


def filled(data, path, bands=()):
    """Writes the file with 9 in each empty cell of its states."""
    (recording,) = data.recordings
    nines = np.full_like(recording.states, 9)
    write(recording.filled(nines, np.isnan(recording.states), dict.fromkeys(bands, nines)), path)
    return path


@pytest.mark.parametrize(
    ("cells", "given", "context"),
    [("1,,3,4,,", None, 4), ("1,,3,4,5,6", None, 6), ("1,2,,4,5,6", 3, 2), ("1,2,3,4,5,6", 3, 3)],
)
def test_the_history_runs_to_the_last_measured_row(cells, given, context, source):
    rows = " ".join(f"{k},{cell}" for k, cell in enumerate(cells.split(",")))
    assert source(f"t,x {rows}", context=given).to_predict.context.tolist() == [context]


def test_a_complete_file_leaves_nothing_to_predict(source):
    with pytest.raises(InputError, match="nothing to predict"):
        _ = source("t,x 0,1 1,2").to_predict


def test_empty_text_cells_stay_empty(source, tmp_path):
    output = filled(source("t,x,note 0,1,a 1,2", horizon=1), tmp_path / "out.csv")
    assert output.read_text().split() == ["t,x,note", "0,1.0,a", "1,2.0,", "2,9.0,"]


@pytest.mark.parametrize(
    ("times", "added"),
    [(("23:30", "00:00"), "00:30"), (("26:00:00", "26:30:00"), "27:00:00")],
)
def test_added_rows_spell_the_clock_as_the_file_does(times, added, source, tmp_path):
    data = source("t,x {},1 {},2".format(*times), horizon="30 min")
    assert pd.read_csv(filled(data, tmp_path / "out.csv")).t.tolist() == [*times, added]


def test_runs_that_were_parted_by_lines_get_a_column(source, tmp_path):
    output = filled(source("t,x 0,1 1,2  0,3 1,4", horizon=1), tmp_path / "out.csv")
    assert pd.read_csv(output).trajectory.tolist() == [1, 1, 2, 2, 1, 2]


@pytest.mark.parametrize(("suffix", "load"), [(".csv", pd.read_csv), (".xlsx", pd.read_excel)])
def test_the_output_has_one_decimal_mark(suffix, load, source, tmp_path):
    output = filled(source("t;x;u 0,5;1;841 1,5;;1.000", controls="u"), tmp_path / f"out{suffix}")
    assert load(output).to_numpy().tolist() == [[0.5, 1, 841], [1.5, 9, 1000]]


def test_a_long_table_stays_long(source, tmp_path):
    text = "t,name,value 0,x,1 0,y,2 0,note,ok 1,x, 1,note,late"
    data = source(text, horizon=1, states=["x", "y"], long=["name", "value"])
    assert filled(data, tmp_path / "out.csv", ["_low"]).read_text().split() == [
        *("t,name,value,value_low", "0,x,1,9.0", "0,y,2,9.0", "0,note,ok,", "1,x,9.0,9.0"),
        *("1,note,late,", "1,y,9.0,9.0", "2,x,9.0,9.0", "2,y,9.0,9.0"),
    ]


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_labels_do_not_merge_in_a_format_with_types(suffix, source, tmp_path):
    data = source("run,t,x 1.1,0,1 1.1,1, 1.10,0,2 1.10,1,", trajectory="run")
    output = filled(data, tmp_path / f"out{suffix}")
    (again,) = FileData(str(output), "t", states="x", trajectory="run").recordings
    assert again.states[:, 0].tolist() == [1, 9, 2, 9]
    assert again.lengths.tolist() == [2, 2]


def test_every_column_gets_a_name_that_matlab_accepts(tmp_path, caplog):
    names = ["(a)", "θ", "a b", "a_b", "a.b", "2", "é" * 70, "site"]
    frame = pd.DataFrame([[*range(7), "Zürich"], [*range(7), "Rome"]], columns=names)
    write(frame, tmp_path / "out.mat")
    saved = loadmat(tmp_path / "out.mat", simplify_cells=True)
    expected = ["x_a_", "theta", "a_b_2", "a_b", "a_b_3", "x2", "e" * 58]
    assert [saved[name][0] for name in expected] == [*range(7)]
    assert saved["site"].tolist() == ["Zürich", "Rome"]
    assert "'θ' is written as 'theta'" in caplog.text


@pytest.mark.parametrize(
    ("suffix", "load"), [(".parquet", pd.read_parquet), (".npz", np.load), (".mat", loadmat)]
)
def test_repeated_names_are_numbered(suffix, load, tmp_path):
    write(pd.DataFrame([[1, 2, 3]], columns=["a", "a", "a_2"]), path := tmp_path / f"out{suffix}")
    assert [np.asarray(load(path)[name]).item() for name in ("a", "a_3", "a_2")] == [1, 2, 3]


def test_text_in_a_spreadsheet_stays_text(tmp_path):
    write(pd.DataFrame({"a\x02": ["bell\x07", "=1+1", "#N/A"]}), tmp_path / "out.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"]
    assert [cell.value for cell in cells] == ["a_x0002_", "bell_x0007_", "=1+1", "#N/A"]
    assert {cell.data_type for cell in cells} == {"s"}
    with pytest.raises(InputError, match=r"long\.xlsx.*over 32767 characters"):
        write(pd.DataFrame({"a": ["x" * 40000]}), tmp_path / "long.xlsx")
    assert [path.name for path in tmp_path.iterdir()] == ["out.xlsx"]


def test_an_input_is_known_through_a_folder_that_does_not_exist(tmp_path):
    (tmp_path / "in.csv").touch()
    with pytest.raises(InputError, match="also an input"):
        check_output(tmp_path / "absent" / ".." / "in.csv", [tmp_path / "in.csv"], FORMATS)


def test_an_output_that_cannot_be_written_goes_by_its_own_name(tmp_path):
    (tmp_path / "file").touch()
    output = tmp_path / "file" / "out.csv"
    with pytest.raises(InputError, match=r"out\.csv cannot be written"):
        check_output(output, [], FORMATS)
    with pytest.raises(InputError, match=r"file.out\.csv cannot be written"):
        write(pd.DataFrame({"a": [1]}), output)
    with pytest.raises(InputError) as caught, replacing(tmp_path / "full.csv") as temporary:
        raise OSError(28, "No space left on device", str(temporary))
    assert (
        str(caught.value) == f"{tmp_path / 'full.csv'} cannot be written: No space left on device"
    )
