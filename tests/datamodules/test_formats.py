"""MATLAB's structs and cells, and the conventions of NetCDF."""

import struct

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.io import loadmat, savemat

from datamodules import FileData, InputError
from datamodules.readers.writing import write

T = np.arange(16) / 8
X = np.exp(-2 * T)
PAIR = np.stack([X, -3 * X], 1)


def read(path, time="t", states="y", **options):
    return FileData(str(path), time, states=states, split=[0, 0, 1], **options).test_sets()[0]


def cell(*items):
    cells = np.empty((1, len(items)), object)
    for index, item in enumerate(items):
        cells[0, index] = item
    return cells


def structs(**fields):
    array = np.empty((1, 2), [(name, object) for name in fields])
    for name, values in fields.items():
        array[name] = cell(*values)
    return array


def put(group, name, value):
    """Stores a value as MATLAB 7.3 does."""

    def references(cells):
        store = group.file.require_group("#refs#")
        made = [put(store, str(id(cells)) + f"-{len(store)}", item).ref for item in cells.flat]
        return np.array(made, h5py.ref_dtype).reshape(cells.shape).T

    if isinstance(value, dict):
        item, kind = group.create_group(name), "struct"
        for field, inner in value.items():
            put(item, field, inner)
    elif isinstance(value, str):
        item, kind = group.create_dataset(name, data=np.uint16([[ord(c)] for c in value])), "char"
    elif value.dtype.names:
        item, kind = group.create_group(name), "struct"
        for field in value.dtype.names:
            item[field] = references(value[field])
    elif value.dtype == object:
        item, kind = group.create_dataset(name, data=references(value)), "cell"
    else:
        item, kind = group.create_dataset(name, data=value.reshape(len(value), -1).T), "double"
    item.attrs["MATLAB_class"] = np.bytes_(kind)
    return item


@pytest.fixture(params=["7", "7.3"])
def mat(request, tmp_path):
    def save(**variables):
        path = tmp_path / "data.mat"
        if request.param == "7":
            savemat(path, variables, oned_as="column")
        else:
            with h5py.File(path, "w", userblock_size=512) as file:
                for name, value in variables.items():
                    put(file, name, value)
        return path

    return save


def test_struct_fields_have_dotted_names_and_columns_become_states(mat):
    path = mat(simout={"time": T, "signals": {"values": PAIR, "label": "speed"}}, u=T**2)
    for controls in (None, "u"):
        data = read(path, "simout.time", "simout.signals.values", controls=controls)
        assert data.names.states == ("values0", "values1")
        np.testing.assert_allclose(data.states, [PAIR])


def test_structs_that_share_a_time_are_signals_to_be_named(mat):
    path = mat(t=T, signals=structs(values=[X, -3 * X]))
    with pytest.raises(InputError, match=r"signals\(1\).values"):
        read(path, states="signals.values")
    data = read(path, states=["signals(1).values", "signals(2).values"])
    np.testing.assert_allclose(data.states, [PAIR])


TIMES, STATES = (T, T[:10]), (PAIR, 2 * PAIR[:10])
LISTS = {
    "cells": ({"t": cell(*TIMES), "y": cell(*STATES)}, "t", "y"),
    "structs": ({"runs": structs(t=TIMES, y=STATES)}, "runs.t", "runs.y"),
    "cells of structs": (
        {"runs": cell(*({"t": t, "y": y} for t, y in zip(TIMES, STATES, strict=True)))},
        "runs.t",
        "runs.y",
    ),
    "cells of matrices": (
        {"runs": cell(*map(np.column_stack, zip(TIMES, STATES, strict=True)))},
        0,
        [1, 2],
    ),
}


@pytest.mark.parametrize("form", LISTS)
def test_a_list_holds_trajectories_and_is_written_back_as_one(form, mat, tmp_path):
    variables, time, states = LISTS[form]
    path = mat(**variables)
    data = read(path, time, states)
    assert data.lengths.tolist() == [16, 10]
    np.testing.assert_allclose(data.states[1, :10], STATES[1])
    (recording,) = FileData(str(path), time, states=states).recordings
    values = recording.states
    contents = recording.filled(values + 1, values < 9, {"_low": values})
    write(contents, output := tmp_path / "out.mat")
    again = read(output, time, states if time else ["runs1", "runs2"])
    np.testing.assert_allclose(again.states, data.states + 1)
    assert {loadmat(output)[name].shape for name in variables} == {(1, 2)}


def test_a_matrix_has_columns_by_position(mat):
    table = np.column_stack([np.tile(T, 2), np.repeat([1, 2], 16), np.append(X, 2 * X)])
    data = read(mat(data=table, gain=np.ones(1)), 0, 2, trajectory=1)
    np.testing.assert_allclose(data.states[..., 0], [X, 2 * X])
    path = mat(t=T, y=PAIR, other=PAIR)
    np.testing.assert_allclose(read(path, states="y1").states[0, :, 0], -3 * X)
    with pytest.raises(InputError, match="one matrix, and this has 2"):
        read(path, states=1)
    with pytest.raises(InputError, match="no column 'y2'"):
        read(path, states="y2")


def element(kind, data):
    return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)


def add_object(path, name, kind):
    """Adds an instance of one of MATLAB's classes, which is a handle into hidden storage."""
    handle = np.uint32([0xDD000000, 2, 1, 1, 1, 1])
    if h5py.is_hdf5(path):
        with h5py.File(path, "a") as file:
            file.create_dataset(name, data=[handle]).attrs["MATLAB_class"] = np.bytes_(kind)
        return
    shape = element(5, struct.pack("<ii", 6, 1))
    inner = element(6, struct.pack("<II", 13, 0)) + shape + element(1, b"")
    words = b"".join(element(1, word.encode()) for word in (name, "MCOS", kind))
    body = element(6, struct.pack("<II", 17, 0)) + words
    with path.open("ab") as file:
        file.write(element(14, body + element(14, inner + element(6, handle.tobytes()))))


def test_an_object_is_named_and_spoils_nothing_else(mat):
    path = mat(t=T, y=X)
    add_object(path, "when", "datetime")
    add_object(path, "log", "table")
    np.testing.assert_allclose(read(path).states[0, :, 0], X)
    for name in ("when", "log.Time"):
        with pytest.raises(InputError, match=f"'{name.split('.')[0]}' cannot be read.*MATLAB"):
            read(path, time=name)


def test_predict_keeps_structs_and_text_and_names_what_it_cannot(mat, tmp_path, caplog):
    rig = {"site": "Zürich", "gains": cell(X, "high"), "z": {"n": np.array([3.0])}}
    add_object(path := mat(t=T, y=X, rig=rig), "log", "table")
    (recording,) = FileData(str(path), "t", states="y").recordings
    write(recording.filled(recording.states, recording.states < 0, {}), tmp_path / "out.mat")
    saved = loadmat(tmp_path / "out.mat", simplify_cells=True)["rig"]
    assert (saved["site"], saved["gains"][1], saved["z"]) == ("Zürich", "high", {"n": 3})
    np.testing.assert_array_equal(saved["gains"][0], X)
    assert "'log' is a MATLAB" in caplog.text


def save_netcdf(path, dataset):
    """Version 4 is written by hand: the attributes, and a scale for each dimension."""
    dataset.to_netcdf(classic := path.with_name("classic.nc"), engine="scipy")
    if path == classic:
        return path
    with xr.open_dataset(classic, engine="scipy", decode_cf=False) as raw:
        raw.load()
    with h5py.File(path, "w") as file:
        for name, variable in raw.variables.items():
            attributes = file.create_dataset(name, data=variable.to_numpy()).attrs
            for key, value in variable.attrs.items():
                attributes[key] = np.bytes_(value) if isinstance(value, str) else [value]
        for name, size in raw.sizes.items():
            note = "This is a netCDF dimension but not a netCDF variable." * (name not in file)
            file.require_dataset(name, (size,), "i1").make_scale(note or name)
        for name in raw.data_vars:
            for axis, dimension in zip(file[name].dims, raw[name].dims, strict=True):
                axis.attach_scale(file[dimension])
    return path


NETCDF = pytest.mark.parametrize("name", ["classic.nc", "four.nc", "plain.h5"])


@NETCDF
def test_packing_fill_values_and_dates_are_decoded(name, tmp_path):
    y = np.where(np.arange(16) == 7, np.nan, X)
    dataset = xr.Dataset({"y": ("t", y)}, {"t": pd.date_range("2024-01-01", periods=16, freq="6h")})
    dataset.y.encoding = {"dtype": "i2", "scale_factor": 1e-4, "add_offset": 0.5, "_FillValue": -9}
    data = read(save_netcdf(tmp_path / name, dataset), origin="2023-12-31")
    np.testing.assert_allclose(data.states[0, :, 0], y, atol=1e-4)
    np.testing.assert_allclose(data.times[0], 86400 + 21600 * np.arange(16))


@NETCDF
def test_dimension_names_tell_axes_of_equal_length_apart(name, tmp_path):
    field = np.sin(np.pi * T) * X[:, None] * np.arange(1, 17)[:, None, None]
    variables = {"y": (("x", "case", "t"), field.transpose(2, 0, 1)), "z": (("t", "state"), PAIR)}
    path = save_netcdf(tmp_path / name, xr.Dataset(variables, {"t": T, "x": T}))
    np.testing.assert_allclose(read(path, space=["x"]).states[..., 0], field)
    np.testing.assert_allclose(read(path, states="z").states, [PAIR])


def test_values_that_netcdf_never_wrote_are_unobserved(tmp_path):
    dataset = xr.Dataset({"y": ("t", np.append(X[:-1], 9.969209968386869e36))}, {"t": T})
    dataset.y.encoding = {"_FillValue": None}
    states = read(save_netcdf(tmp_path / "classic.nc", dataset)).states
    np.testing.assert_allclose(states[0, :, 0], [*X[:-1], np.nan])
