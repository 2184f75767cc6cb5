import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules import FileData, InputError

CLEAN = "t,x,u\n" + "".join(f"{k / 4},{k * k / 8 - 1.5},{k % 3 + k / 2}\n" for k in range(12))
LINES = CLEAN.splitlines()
HEAD, ROWS = LINES[0], LINES[1:]


def read(path, **options):
    source = FileData(str(path), **{"time": "t", "states": ["x"], "controls": ["u"]} | options)
    data = source.observed(whole=True)
    return torch.cat([data.times[..., None], data.states, data.control(data.times)], -1).numpy()


@pytest.fixture
def saved(tmp_path):
    def save(text, name="data.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


def joined(*lines):
    return "\n".join(lines) + "\n"


EXPECTED = np.array([[list(map(float, row.split(","))) for row in ROWS]])
FORMS = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "runs of spaces": joined(*("  " + line.replace(",", "    ") for line in LINES)),
    "bars": CLEAN.replace(",", "|"),
    "padded cells": CLEAN.replace(",", " , "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in the rows only": joined(HEAD, *(row + "," for row in ROWS)),
    "quoted names in capitals": joined('"T", "X" ,"U"', *ROWS),
    "everything quoted": joined(*('"' + line.replace(",", '","') + '"' for line in LINES)),
    "byte order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "comments": joined(
        "# made, by hand", HEAD, *ROWS[:4], "# paused, then, resumed, twice, again", *ROWS[4:]
    ),
    "header behind a hash": joined("# " + HEAD, *ROWS),
    "header behind a percent sign": joined("% t x u", *(row.replace(",", " ") for row in ROWS)),
    "title and metadata": joined(
        '"Rig 4, results', "", "Date,2024-01-05", "Gain,2.5,0.1", "", *LINES
    ),
    "units row": joined(HEAD, "s,°C,m/s", *ROWS),
    "units row in Latin-1": joined(HEAD, "s,°C,m/s", *ROWS).encode("latin-1"),
    "empty rows": joined("", HEAD, "", *ROWS[:3], ",,", "", *ROWS[3:], "", ",,"),
    "leading rows without values": joined(HEAD, "-0.5,,", "-0.25,NaN,NaN", *ROWS),
    "text column": joined("note," + HEAD, *(f'"a, b #{k}",{row}' for k, row in enumerate(ROWS))),
    "a row of totals": joined("id," + HEAD, *(f"a,{row}" for row in ROWS), "Total,16.5,45.25,45"),
    "index column": joined("," + HEAD, *(f"{k},{row}" for k, row in enumerate(ROWS))),
    "reverse order": joined(HEAD, *ROWS[::-1]),
    "a row twice": joined(HEAD, *ROWS[:5], *ROWS[4:]),
    "header twice": joined(*LINES[:6], HEAD, *LINES[6:]),
    "typographic minus": CLEAN.replace("-", "−"),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_text_give_the_clean_result(form, saved):
    np.testing.assert_allclose(read(saved(FORMS[form], "data.dat")), EXPECTED)


@pytest.mark.parametrize(
    "lines", [ROWS, LINES, ["A title", *ROWS]], ids=["bare", "header", "title"]
)
def test_columns_by_position(lines, saved):
    np.testing.assert_allclose(
        read(saved(joined(*lines)), time=0, states=[1], controls=[2]), EXPECTED
    )


def test_a_single_column_with_decimal_commas(saved):
    path = saved(joined("x", *(row.split(",")[1].replace(".", ",") for row in ROWS)))
    np.testing.assert_allclose(read(path, time=None, dt=0.25, controls=None), EXPECTED[..., :2])


def test_spreadsheets_and_parquet(saved, tmp_path):
    frame = pd.read_csv(saved(CLEAN))
    with pd.ExcelWriter(tmp_path / "data.xlsx") as book:
        pd.DataFrame({"about": ["nothing"]}).to_excel(book, sheet_name="notes")
        frame.to_excel(book, sheet_name="data", startrow=2, startcol=1, index=False)
    frame.set_index("t").to_parquet(tmp_path / "data.parquet")
    for name in ("data.xlsx", "data.parquet"):
        np.testing.assert_allclose(read(tmp_path / name), EXPECTED)


def with_times(times):
    return joined(
        HEAD, *(f'"{t}",{row.split(",", 1)[1]}' for t, row in zip(times, ROWS, strict=True))
    )


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%SZ",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y",
        "%d %b %Y",
        "%B %d, %Y",
        "%Y%m%d",
        "%Y/%m/%d",
    ],
)
def test_dates_count_in_seconds(form, saved):
    stamps = pd.date_range("2023-12-26", periods=12, freq="D")
    np.testing.assert_allclose(
        read(saved(with_times(stamps.strftime(form))))[0, :, 0], 86400 * np.arange(12)
    )


def test_dates_across_a_change_of_offset(saved):
    stamps = pd.date_range("2024-03-30 22:00", periods=12, freq="h", tz="Europe/Paris")
    np.testing.assert_allclose(read(saved(with_times(stamps)))[0, :, 0], 3600 * np.arange(12))


def test_clock_times_across_midnight(saved):
    stamps = pd.date_range("2024-01-01 23:55", periods=12, freq="min").strftime("%H:%M:%S")
    np.testing.assert_allclose(read(saved(with_times(stamps)))[0, :, 0], 60 * np.arange(12))


def test_day_and_month_that_cannot_be_told_apart_need_a_format(saved):
    path = saved(with_times(pd.date_range("2024-02-01", periods=12).strftime("%d/%m/%Y")))
    with pytest.raises(InputError, match=r"line 3.*told apart.*--data.date_format"):
        read(path)
    np.testing.assert_allclose(read(path, date_format="%d/%m/%Y")[0, :, 0], 86400 * np.arange(12))


@pytest.mark.parametrize(
    ("times", "step"),
    [
        ([f"{1.7e9 + k / 100:.2f}" for k in range(12)], 0.01),
        ([f"{k / 30:.3f}" for k in range(12)], 1 / 30),
    ],
)
def test_a_step_that_jitters_through_rounding_is_even(times, step, saved):
    steps = np.diff(read(saved(with_times(times)))[0, :, 0])
    assert np.ptp(steps) < 1e-12
    assert steps[0] == pytest.approx(step, rel=1e-3)


def test_times_that_are_really_uneven_stay_so(saved):
    times = np.array([0, 1, 2, 4, 5, 6, 7, 10, 11, 12.5, 13, 14])
    np.testing.assert_allclose(read(saved(with_times(times)))[0, :, 0], times)


def test_rows_and_a_glob_of_files(saved, tmp_path):
    saved(CLEAN, "a.csv")
    saved(CLEAN.replace(",", "\t"), "b.csv")
    np.testing.assert_allclose(
        read(tmp_path / "*.csv", rows=":-2"), np.repeat(EXPECTED[:, :10], 2, 0)
    )


def test_empty_cells_are_unobserved_states_and_bridged_controls(saved):
    values = read(
        saved(
            joined(
                HEAD, *(f"{k},{'' if k == 3 else k},{'' if k == 5 else k * k}" for k in range(12))
            )
        )
    )
    assert np.isnan(values[0, :, 1]).nonzero()[0].tolist() == [3]
    assert values[0, 5, 2] == pytest.approx(25)


def replaced(line, text):
    return joined(*LINES[: line - 1], text, *LINES[line:])


REFUSED = {
    "word": (replaced(5, "0.75,oops,1"), r"line 5, column 'x': 'oops'"),
    "word in the first row": (replaced(2, "0,oops,1"), r"line 2, column 'x': 'oops'"),
    "infinity": (replaced(5, "0.75,1,inf"), r"line 5, column 'u': 'inf'"),
    "word as a time": (replaced(5, "soon,1,1"), r"line 5, column 't': 'soon'"),
    "spreadsheet error": (replaced(5, "#DIV/0!,1,1"), r"line 5, column 't': '#DIV/0!'"),
    "no time": (replaced(5, ",1,1"), r"line 5, column 't': the cell is empty"),
    "repeated time": (
        replaced(5, "0.5,9,9"),
        r"line 5: the time 0.5 is repeated from line 4.*--data.trajectory",
    ),
    "extra cell": (replaced(5, "0.75,1,5,2"), r"line 5: there are more cells"),
    "extra cells": (replaced(5, "0,75,1,5,2,5"), r"line 5"),
    "unknown column": (replaced(1, "t,xx,u"), r"no column 'x'. Did you mean 'xx'"),
    "twin columns": (
        joined("t,x,u,x", *(row + ",1" for row in ROWS)),
        r"more than one column is named 'x'",
    ),
    "no header": (joined(*ROWS), r"no header, so give positions"),
    "few rows": (joined(*LINES[:4]), r"too few rows"),
    "header alone": (joined(HEAD), r"no row of numbers"),
    "empty": ("", r"empty"),
    "binary": (bytes(range(256)) * 9, r"not UTF-8 text"),
    "truncated": (CLEAN[:-8], r"line 13.*truncated"),
    "lost control": (
        joined(*LINES[:3], *(row.rsplit(",", 1)[0] + "," for row in ROWS[2:])),
        r"line 4, column 'u': the control is missing",
    ),
    "hidden gap": (replaced(5, "0.75,1").replace(",", " "), r"line 5: a cell is missing"),
    "thousands or decimals": (
        joined("t\tx\tu", *(f"{k}\t1,{k}25\t1" for k in range(10))),
        r"line 2.*decimals or thousands",
    ),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_fault_is_named_with_its_file_and_place(fault, saved):
    text, message = REFUSED[fault]
    with pytest.raises(InputError, match=r"data\.csv.*" + message):
        read(saved(text))


@pytest.mark.parametrize("name", ["data.xlsx", "data.parquet", "data.npz", "data.mat", "data.h5"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short"])
def test_a_broken_binary_file_is_named(name, content, saved):
    with pytest.raises(InputError, match=f"{name}: not a readable"):
        read(saved(content, name))


def test_a_table_past_the_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr("datamodules.readers.request.MOST_VALUES", 20)
    with pytest.raises(InputError, match="the limit is 20"):
        read(saved(CLEAN))


def test_splits_are_by_trajectory_where_there_are_several_and_else_by_time(saved):
    rows = [f"{run},{k},{100 * run + k}" for run in range(10) for k in range(100)]
    options = {"time": "t", "states": "x", "trajectory": "run", "split": [0.5, 0.3, 0.2]}
    several = FileData(str(saved(joined("run,t,x", *rows))), **options)
    parts = [*several.splits[:2], *several.test_sets()]
    assert [len(part) for part in parts] == [5, 3, 2]
    assert sorted(float(x) for part in parts for x in part.states[:, 0, 0]) == list(
        range(0, 1000, 100)
    )
    single = FileData(str(saved(joined("run,t,x", *rows[:100]))), **options)
    train, validation, whole, held_out = single.splits
    (test,) = single.test_sets()
    assert (int(whole.lengths), int(test.context), int(test.lengths)) == (80, 80, 100)
    assert held_out.view(4, 20).sum(1).tolist() == [7, 8, 7, 8]
    assert train.mask[..., 0].equal(~held_out)
    assert (validation.mask[..., 0] & (validation.index >= validation.context)).equal(held_out)


@given(
    seed=st.integers(0, 10**6),
    runs=st.integers(1, 4),
    marks=st.sampled_from(
        [(",", "."), (";", ","), (";", "."), ("\t", "."), ("\t", ","), (" ", ".")]
    ),
    order=st.sampled_from(["sorted", "interleaved", "reversed"]),
    above=st.sampled_from(["", "A title\n\n", "# note\n", "\ufeff"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    case=st.sampled_from([str.lower, str.upper]),
    scale=st.sampled_from([1e-12, 1.0, 1e12]),
    suffix=st.sampled_from([".csv", ".txt", ".tsv", ".xlsx", ".parquet"]),
)
def test_random_trajectories_survive_a_random_form(
    seed, runs, marks, order, above, newline, case, scale, suffix
):
    random = np.random.default_rng(seed)
    values = random.standard_normal((runs, 9, 3)) * scale
    values[..., 0] = random.uniform(0.1, 1, (runs, 9)).cumsum(1)
    values[..., 0] -= values[:, :1, 0]
    frame = pd.DataFrame(values.reshape(-1, 3), columns=["t", "x", "u"]).assign(
        run=np.repeat(list("abcd")[:runs], 9)
    )
    frame = {
        "sorted": frame,
        "interleaved": frame.sort_values("t", kind="stable"),
        "reversed": frame[::-1],
    }[order]
    frame = frame[random.permutation(frame.columns)].rename(columns=case)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"data{suffix}"
        if suffix in (".xlsx", ".parquet"):
            (frame.to_excel if suffix == ".xlsx" else frame.to_parquet)(path, index=False)
        else:
            text = above + frame.to_csv(
                sep=marks[0], decimal=marks[1], index=False, lineterminator="\n"
            )
            path.write_bytes(text.replace("\n", newline).encode())
        result = read(path, trajectory="run")
    np.testing.assert_allclose(
        result, values[::-1] if order == "reversed" else values, rtol=1e-9, atol=1e-15 * scale
    )
