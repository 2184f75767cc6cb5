"""Times, names and text as instruments and spreadsheets save them."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch

from datamodules import FileData, InputError

T = np.arange(12) / 4
X = np.exp(-2 * T)


@pytest.fixture
def read(tmp_path):
    """Gives the trajectories in a file, which it first writes if it is given the lines."""

    def run(lines, encoding="utf-8", **options):
        path = lines
        if isinstance(lines, list):
            (path := tmp_path / "data.csv").write_text("\n".join(lines) + "\n", encoding)
        source = FileData(str(path), **{"time": "t", "states": "x", "split": [0, 0, 1]} | options)
        return source.test_sets()[0]

    return run


def rows(*columns, separator=","):
    return [separator.join(map(str, row)) for row in zip(*columns, strict=True)]


def timed(times):
    return ["t,x", *rows(times, np.exp(-np.arange(len(times)) / 8))]


@pytest.mark.parametrize("unit", [1, 0.1], ids=["whole", "tenths"])
def test_exact_times_that_look_like_a_rounded_grid_stay(unit, read):
    times = (np.floor(3.5 * np.arange(20)) * unit).round(1)
    data = read(["t,x", *rows(times, np.exp(-0.05 * times / unit))])
    np.testing.assert_array_equal(data.times[0], times)


def test_the_same_digits_are_a_rounded_grid_where_the_states_say_so(read):
    times = 0.35 * np.arange(20)
    data = read(["t,x", *rows(np.floor(10 * times + 1e-9) / 10, np.exp(-times / 2))])
    np.testing.assert_allclose(data.times[0], times, rtol=2e-3)


CLOCKS = {
    "past a day": (["0:00:00", "13:00:00", "27:00:00", "60:00:00"], None, [0, 13, 27, 60], 3600),
    "a long gap": (["1:00:00", "2:00:00", "22:00:00"], None, [0, 1, 21], 3600),
    "days": (["0 days 23:00:00", "1 days 03:00:00"], None, [0, 4], 3600),
    "overnight": (["23:00", "23:30", "00:00", "00:30"], None, [0, 1, 2, 3], 1800),
    "newest first": (["00:30", "00:00", "23:30", "23:00"], None, [0, 1, 2, 3], 1800),
    "twice a day": (["08:00", "20:00", "08:00", "20:00"], None, [0, 1, 2, 3], 43200),
    "office hours": (["9:00", "9:15", "17:00"], None, [0, 15, 480], 60),
    "tenths over the hour": (["59:58.5", "59:59.5", "00:00.5"], None, [0, 1, 2], 1),
    "stated minutes": (["0:00", "0:30", "75:00"], "%M:%S", [0, 30, 4500], 1),
    "stated hours": (["0:00", "0:30", "75:00"], "%H:%M", [0, 30, 4500], 60),
}


@pytest.mark.parametrize("case", CLOCKS)
def test_clock_times_and_durations_count_in_seconds(case, read):
    written, form, counts, unit = CLOCKS[case]
    assert read(timed(written), date_format=form).times[0].tolist() == [unit * k for k in counts]


@pytest.mark.parametrize("written", [["0:00", "0:30", "1:00"], ["20:00", "25:00", "30:00"]])
def test_two_fields_that_may_be_a_stopwatch_need_a_format(written, read):
    with pytest.raises(InputError, match=r"line 4.*hours and minutes or minutes and seconds"):
        read(timed(written))


def test_each_run_passes_midnight_by_itself(read):
    times = np.repeat(["23:00:00", "23:30:00", "00:00:00"], 2)
    data = read(["run,t,x", *rows("ababab", times, range(6))], trajectory="run")
    assert data.times.tolist() == [[0, 1800, 3600]] * 2


def test_runs_that_follow_each_other_are_not_sorted_into_one(read):
    with pytest.raises(InputError, match=r"line 14.*starts again \(2 resets.*--data.trajectory"):
        read(timed(np.concatenate([T, T + 0.01, T + 0.02])))


@pytest.mark.parametrize(
    "order",
    [np.random.default_rng(0).permutation(12), np.roll(range(12), 5), [0, 9, *range(1, 9), 11, 10]],
    ids=["shuffled", "halves swapped", "strays"],
)
def test_one_run_may_be_in_any_order(order, read):
    np.testing.assert_allclose(read(["t,x", *rows(T[order], X[order])]).states[0, :, 0], X)


@pytest.mark.parametrize("heading", ["Step Information: R={}K  (Run: 1/3)", "# run {}", "", "t\tx"])
def test_a_line_after_which_the_time_starts_again_parts_runs(heading, read):
    lines = ["t\tx"]
    for k in (1, 2, 3):
        lines += [heading.format(k), *rows(T, k * X, separator="\t")]
    np.testing.assert_allclose(read(lines).states[..., 0], np.outer([1, 2, 3], X))


def test_labels_that_are_equal_as_numbers_are_different_runs(read):
    lines = ["run,t,x", *rows(["1.1"] * 12, T, X), *rows(["1.10"] * 12, T + 5, 2 * X)]
    for column in ("run", 0):
        np.testing.assert_allclose(read(lines, trajectory=column).states[..., 0], [X, 2 * X])


def test_a_name_that_is_a_number_wins_over_the_position(read):
    lines = ["t,2,3", "second,Volt,Volt", *rows(T, X, -X)]
    np.testing.assert_allclose(read(lines, states=2).states[0, :, 0], X)
    with pytest.raises(InputError, match="2 is both a position and the name"):
        read(lines[:1] + lines[2:], time=0, states=2)


@pytest.mark.parametrize("separator", [";", "\t"])
@pytest.mark.parametrize("marks", [".,", ",."])
def test_the_files_decimal_mark_tells_what_marks_thousands(marks, separator, read):
    lines = rows(["0.0", "0.25", "0.5"], ["841", "1,000", "-2,500"], separator=separator)
    lines = [line.translate(str.maketrans(".,", marks)) for line in lines]
    assert read([f"t{separator}x", *lines]).states.flatten().tolist() == [841, 1000, -2500]


@pytest.mark.parametrize("mark", ["", "% ", "#   "])
def test_padded_names_keep_their_spaces(mark, read):
    lines = ["% Model:   a.mph", f"{mark}Time (s)    T1 (K)     T2 (K)"]
    data = read([*lines, *rows(T, -X, X, separator="     ")], time="Time (s)", states="T2 (K)")
    np.testing.assert_allclose(data.states[0, :, 0], X)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8", "utf-8-sig"])
def test_text_from_windows_keeps_every_character(encoding, tmp_path):
    sites = ["a"] * 11 + ["Zürich – 5 €"]
    (path := tmp_path / "data.csv").write_text(
        "\r\n".join(["t,T (°C),site", *rows(T, X, sites)]), encoding, newline=""
    )
    (recording,) = FileData(str(path), "t", states="T (°C)").recordings
    frame = recording.filled(recording.states, np.zeros((12, 1), bool), {})
    np.testing.assert_allclose(frame["T (°C)"], X)
    assert frame["site"].tolist() == sites


def test_bytes_that_are_no_known_text_are_refused_not_replaced(read, tmp_path):
    (path := tmp_path / "odd.csv").write_bytes("\n".join(timed(T)).encode() + b"\n# \x81\xfc")
    with pytest.raises(InputError, match="not UTF-8 text"):
        read(path)


@pytest.mark.parametrize("name", [None, "when"])
@pytest.mark.parametrize(
    ("index", "step"),
    [
        (pd.Index(T), 0.25),
        (pd.RangeIndex(0, 24, 2), 2),
        (pd.date_range("2024-01-01", periods=12, freq="h"), 3600),
    ],
)
def test_a_parquet_index_can_be_the_time(index, step, name, read, tmp_path):
    pd.DataFrame({"x": X}, index.rename(name)).to_parquet(tmp_path / "data.parquet")
    data = read(tmp_path / "data.parquet", time=name or "index")
    np.testing.assert_allclose(data.times[0], step * np.arange(12))


def test_a_parquet_index_may_also_be_a_column(read, tmp_path):
    pd.DataFrame({"t": T, "x": X}).set_index("t", drop=False).to_parquet(tmp_path / "data.pq")
    np.testing.assert_allclose(read(tmp_path / "data.pq").times[0], T)


@pytest.mark.parametrize(
    ("cell", "message"), [("=B4/2", "the formula has no stored value"), ("#DIV/0!", "'#DIV/0!'")]
)
def test_a_spreadsheet_cell_without_a_value_is_named(cell, message, read, tmp_path):
    book = openpyxl.Workbook()
    for row in [("t", "x", "y"), *zip(T, X, X, strict=True)]:
        book.active.append(row)
    book.active["B5"] = cell
    book.save(path := tmp_path / "data.xlsx")
    with pytest.raises(InputError, match=f"row 5, column 'x': {message}"):
        read(path)
    np.testing.assert_allclose(read(path, states="y").states[0, :, 0], X)


@pytest.mark.parametrize("order", [["run", "t"], ["name", "run", "t"]])
@pytest.mark.parametrize("clock", [{"time": "t"}, {"time": None, "dt": 0.25}])
def test_a_long_table_reads_as_the_wide_one(order, clock, read):
    wide = pd.concat(
        pd.DataFrame({"run": k, "t": T, "x": k * X, "y": -X, "u": T**2, "state": "ok"})
        for k in (1, 2)
    )
    long = wide.melt(["run", "t"], var_name="name").sort_values(order, kind="stable")
    options = {"states": ["y", "X"], "controls": "u", "trajectory": "run", **clock}
    one = read(wide.to_csv(index=False).splitlines(), **options)
    other = read(long.to_csv(index=False).splitlines(), long=["name", "value"], **options)
    assert other.names == one.names
    assert torch.equal(other.times, one.times)
    torch.testing.assert_close(other.states, one.states)
    torch.testing.assert_close(other.control(other.times), one.control(one.times))


def test_a_name_that_a_long_table_lacks_is_named(read):
    with pytest.raises(InputError, match=r"no variable 'x'. Did you mean 'xx'"):
        read(["t,name,value", *rows(T, ["xx"] * 12, X)], long=["name", "value"])
