import h5py
import numpy as np
import pytest
from scipy.io import savemat

from datamodules import FileData, InputError
from solvers.controls import SeparableControl

T, X = np.linspace(0, 1, 20), np.arange(16) / 8
FIELD = np.sin(np.pi * (X - T[:, None]))[None] * np.arange(1, 4)[:, None, None]  # (run, t, x)


def read(path, **options):
    return FileData(str(path), **{"time": "t", "states": ["s"], "space": ["x"]} | options).observed(
        whole=True
    )


def save(path, **arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.name == "old.mat":
        savemat(path, arrays, oned_as="column")
    else:
        with h5py.File(path, "w", userblock_size=512) as file:
            for name, values in arrays.items():
                if path.suffix == ".mat" and np.iscomplexobj(values):  # as MATLAB 7.3 stores it
                    values = values.copy().view([("real", "f8"), ("imag", "f8")])
                file[name if path.suffix == ".mat" else f"group/{name}"] = (
                    values.T if path.suffix == ".mat" else values
                )
    return path


@pytest.mark.parametrize("name", ["data.npz", "old.mat", "new.mat", "data.h5"])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
@pytest.mark.parametrize("kind", [float, complex])
def test_formats_axis_orders_and_complex_storage(name, order, kind, tmp_path):
    data = read(save(tmp_path / name, T=T[:, None], x=X, s=FIELD.transpose(order).astype(kind)))
    np.testing.assert_allclose(data.states[..., 0], FIELD)
    np.testing.assert_allclose(data.times[0], T, atol=1e-12)
    assert data.periods == (2.0,)


def test_a_repeated_end_point_is_not_counted_in_the_period(tmp_path):
    data = read(
        save(
            tmp_path / "data.npz",
            t=T,
            x=np.arange(17) / 8,
            s=np.concatenate([FIELD, FIELD[..., :1]], -1),
        )
    )
    np.testing.assert_allclose(data.states[..., :-1, 0], FIELD)
    assert data.periods == (2.0,)


def test_a_grid_keeps_its_uneven_coordinates(tmp_path):
    assert read(save(tmp_path / "data.npz", t=T, x=X**2, s=FIELD)).coordinates == (tuple(X**2),)


def test_axes_of_equal_length_need_to_be_named(tmp_path):
    path = save(tmp_path / "data.npz", t=T[:16], x=X, s=FIELD[0, :16].T)
    with pytest.raises(InputError, match=r"cannot be told apart.*--data.axes"):
        read(path)
    np.testing.assert_allclose(read(path, axes=["x", "t"]).states[0, ..., 0], FIELD[0, :16])


def test_a_short_axis_of_a_lone_array_may_be_states_or_trajectories(tmp_path):
    path = save(tmp_path / "data.npz", t=T, s=FIELD[..., 1].T)
    with pytest.raises(InputError, match="cannot be told apart"):
        read(path, space=None)
    assert read(path, space=None, axes=["t", "state"]).states.shape == (1, 20, 3)
    assert read(path, space=None, axes=["t", "run"]).states.shape == (3, 20, 1)


def test_controls_broadcast_and_a_separable_one_is_stored_so(tmp_path):
    path = save(tmp_path / "data.npz", t=T, x=X, s=FIELD, a=T**2, b=np.cos(np.pi * X), c=FIELD)
    data = read(path, controls=["a", "b"])
    assert isinstance(data.control, SeparableControl)
    np.testing.assert_allclose(
        data.control(data.times)[1],
        np.stack(np.broadcast_arrays(T[:, None] ** 2, np.cos(np.pi * X)), -1),
        atol=1e-12,
    )
    data = read(path, controls=["c"])
    np.testing.assert_allclose(data.control(data.times)[..., 0], FIELD, atol=1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"s": FIELD * 1j}, "complex"),
        ({"s": FIELD[:, :7]}, "does not fit"),
        ({"s": np.where(FIELD > 2.9, np.inf, FIELD)}, "infinite"),
        ({"s": np.where(FIELD > 0.9, np.nan, FIELD)}, "NaN"),
        ({"t": T.round(1)}, "repeats a time"),
        ({"x": X.round()}, "increasing values"),
    ],
)
def test_faults_are_named(change, message, tmp_path):
    with pytest.raises(InputError, match=f"data.npz.*{message}"):
        read(save(tmp_path / "data.npz", **{"t": T, "x": X, "s": FIELD} | change))


def test_pickled_arrays_and_links_to_other_files_are_not_opened(tmp_path):
    with pytest.raises(InputError, match="'s' cannot be read, as it is pickled"):
        read(save(tmp_path / "data.npz", t=T, x=X, s=np.array([FIELD, None], object)))
    other = save(tmp_path / "other.h5", s=FIELD)
    with h5py.File(save(tmp_path / "data.h5", t=T, x=X), "a") as file:
        file["s"] = h5py.ExternalLink(other, "group/s")
    with pytest.raises(InputError, match="no array 's'"):
        read(tmp_path / "data.h5")


def test_an_array_past_the_limit_is_refused_before_it_is_loaded(tmp_path):
    with h5py.File(save(tmp_path / "data.h5", t=T, x=X), "a") as file:
        file.create_dataset("s", (10**9, 20, 16), "f8", chunks=True)
    with pytest.raises(InputError, match="the limit"):
        read(tmp_path / "data.h5")
