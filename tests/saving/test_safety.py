import json
import stat
import struct
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from mirrored import Input, Model, Sequential, layers, load_model

KERNEL = "model_weights/d/d/kernel"
REFERENCE = Path(__file__).parents[1] / "keras_reference"


def tiny():
    x = Input((3,), name="x")
    model = Model(x, layers.Dense(2, name="d")(x))
    model.compile("adam", "mse")
    return model


@pytest.fixture
def path(tmp_path):
    tiny().save(tmp_path / "m.h5")
    return tmp_path / "m.h5"


def virtual(file):
    layout = h5py.VirtualLayout((3, 2), "f4")
    layout[:] = h5py.VirtualSource("other.h5", "x", (3, 2))
    file.create_virtual_dataset(KERNEL, layout)


def linked_parent(file):
    file.move("model_weights/d", "elsewhere")
    file["model_weights/d"] = h5py.SoftLink("/elsewhere")


def many_names(file):
    file[KERNEL] = np.zeros(100_000)
    file["model_weights/d"].update({str(i): file[KERNEL] for i in range(50)})
    file["model_weights/d"].attrs["weight_names"] = [str(i) for i in range(50)]


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (lambda f: f.update({KERNEL: h5py.SoftLink("/model_weights/d/d/bias")}), "is a link"),
        (lambda f: f.update({KERNEL: h5py.ExternalLink("other.h5", "/x")}), "is a link"),
        (linked_parent, "is a link"),
        (lambda f: f.create_dataset(KERNEL, (3, 2), "f4", external=[("other.bin", 0, 24)]), "another file"),
        (virtual, "another file"),
        (lambda f: f.create_dataset(KERNEL, data=np.ones((3, 2)), compression="lzf"), "plug-in"),
        (lambda f: f.create_dataset(KERNEL, (10**6, 10**6), "f4", chunks=True), "declares"),
        (many_names, "far more bytes"),
        (lambda f: f.create_dataset(KERNEL, data=["text"]), "not an array of numbers"),
        (lambda f: f.create_dataset(KERNEL, data=np.ones((2, 3))), "needs arrays of shapes"),
        (lambda f: f.create_dataset(KERNEL, data=np.ones(1)), "no array so large"),
        (lambda f: f["model_weights/d"].attrs.update(weight_names=["/model_weights"]), "plain relative name"),
        (lambda f: f["model_weights"].attrs.update(layer_names=["x", "x"]), "twice"),
        (lambda f: f.attrs.update(mirrored_format_version=99), "Upgrade"),
        (lambda f: None, "is missing"),
    ],
)
def test_bad_hdf5_is_refused(path, replace, message):
    with h5py.File(path, "r+") as file:
        del file[KERNEL]
        replace(file)
    with pytest.raises(ValueError, match=rf"m\.h5.*{message}"):
        load_model(path)


def test_a_cycle_of_groups_is_refused(tmp_path):
    tiny().save_weights(path := tmp_path / "m.weights.h5")
    with h5py.File(path, "r+") as file:
        file["layers/dense/again"] = file["layers"]
    with pytest.raises(ValueError, match="cycle"):
        tiny().load_weights(path)


def test_a_heap_that_would_hang_hdf5_is_refused(path):
    data = bytearray(path.read_bytes())
    first_object = data.index(b"GCOL") + 16
    data[first_object : first_object + 16] = bytes(16)
    path.write_bytes(data)
    with pytest.raises(ValueError, match="heap"):
        load_model(path)


def test_a_string_that_declares_gigabytes_is_refused(path):
    with h5py.File(path) as file:
        length = len(file.attrs["model_config"])
    data = path.read_bytes()
    heap = data.index(b"GCOL")
    path.write_bytes(data.replace(struct.pack("<IQ", length, heap), struct.pack("<IQ", 2**31, heap)))
    with pytest.raises(ValueError, match="bytes of text"):
        load_model(path)


def history(dense):
    return dense["inbound_nodes"][0]["args"][0]["config"]["keras_history"]


def doubling(dense):
    for _ in range(20):
        dense.update(class_name="Functional", config={"layers": [dict(dense)]}, inbound_nodes=[{}, {}])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(class_name="Lambda", config={"function": {"class_name": "__lambda__"}}), "is code"),
        (lambda d: d.update(class_name="Lambda", config={"function": ["4wE="], "function_type": "lambda"}), "is code"),
        (lambda d: d.update(class_name="TFOpLambda"), "is code"),
        (lambda d: d.update(class_name="TorchModuleWrapper"), "is code"),
        (lambda d: d.update(class_name="Zen", module="this"), "Unknown layer 'Zen'"),
        (lambda d: d.update(class_name="Zen", module="keras.src.ops"), "Unknown operation"),
        (lambda d: d["config"].update(activation={"class_name": "function", "config": "s", "module": "this"}), "'s'"),
        (lambda d: d["config"].update(vocabulary="words.txt"), "no argument `vocabulary`"),
        (lambda d: d["config"].update(units=10**9), "no array so large"),
        (lambda d: d["config"].update(m={"class_name": "AUC", "config": {"num_thresholds": 10**9}}), "thresholds"),
        (lambda d: d["config"].update(units=json.loads("[" * 200 + "]" * 200)), "nested more than"),
        (lambda d: d.update(name="x"), "same name"),
        (lambda d: history(d).__setitem__(0, "d"), "wait for inputs"),
        (lambda d: history(d).__setitem__(2, 7), "does not exist"),
        (lambda d: d["inbound_nodes"][0].update(args=[[[1.0]]]), "no tensor of the graph"),
        (doubling, "more than 100,000 times"),
    ],
)
def test_bad_configs_are_refused(path, edit, message):
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        edit(config["config"]["layers"][1])
        file.attrs["model_config"] = json.dumps(config)
    with pytest.raises(ValueError, match=rf"m\.h5.*{message}"):
        load_model(path)
    assert "this" not in sys.modules


def link():
    member = zipfile.ZipInfo("assets/link")
    member.external_attr = stat.S_IFLNK << 16
    return member


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("member", "size", "message"),
    [
        ("../up", 1, "plain relative"),
        ("/root", 1, "plain relative"),
        ("a\\b", 1, "plain relative"),
        (link(), 1, "is a link"),
        ("config.json", 1, "same name"),
        ("assets/bomb", 2**25, "declares"),
    ],
)
def test_bad_archives_are_refused(tmp_path, member, size, message):
    tiny().save(path := tmp_path / "m.keras")
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member, bytes(size))
    with pytest.raises(ValueError, match=rf"m\.keras.*{message}"):
        load_model(path)


def test_an_archive_that_was_compressed_loads(tmp_path):
    (model := tiny()).save(tmp_path / "m.keras")
    with zipfile.ZipFile(tmp_path / "m.keras") as old, zipfile.ZipFile(tmp_path / "z.keras", "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))  # which checks our checksums too
    np.testing.assert_equal(load_model(tmp_path / "z.keras").get_weights(), model.get_weights())


@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
def test_a_cut_off_file_is_refused(tmp_path, name):
    tiny().save(path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(ValueError, match=rf"{name}.*(truncated|cut off)"):
        load_model(path)


@pytest.mark.parametrize(
    "load", [load_model, lambda path: Sequential([Input((64,)), layers.Dense(64)]).load_weights(path)]
)
def test_zeroed_weights_are_refused_by_their_checksum(load, tmp_path):
    (model := Sequential([Input((64,)), layers.Dense(64)])).save(path := tmp_path / "m.keras")
    path.write_bytes(path.read_bytes().replace(model.get_weights()[0].tobytes()[:4096], bytes(4096)))
    with pytest.raises(ValueError, match=r"m\.keras.*checksum"):
        load(path)


def damaged(data, rng):
    """Most bytes of a small file are padding, so aim near those that are not."""
    data = np.frombuffer(data, "uint8").copy()
    spots = (rng.choice(np.flatnonzero(data), rng.integers(1, 4)) + rng.integers(-2, 3)) % len(data)
    match rng.integers(8):
        case 0:
            return data[: spots[0]].tobytes()
        case 1 | 2:
            data[spots[0] : spots[0] + rng.integers(1, 64)] = rng.choice([0, 255])
        case 3 | 4:
            data[spots] ^= np.uint8(1 << rng.integers(8))
        case _:
            data[spots] = rng.integers(256, size=len(spots))
    return data.tobytes()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["m.h5", "m.keras", "m.weights.h5", "model_keras2.h5"])
def test_random_damage_gives_a_model_or_a_named_error(tmp_path, rng, name):
    path, model = tmp_path / name, Sequential([Input((3,)), layers.Dense(2), layers.BatchNormalization()])
    model.compile("adam", "mse")
    (model.save_weights if "weights" in name else model.save)(path)
    whole = (REFERENCE / "dense_sgd_mse" / name if "keras2" in name else path).read_bytes()
    errors = []
    for _ in range(100):
        path.write_bytes(damaged(whole, rng))
        before = model.get_weights()
        try:
            model.load_weights(path) if "weights" in name else load_model(path)
        except ValueError as error:
            errors.append(str(error))
            np.testing.assert_equal(model.get_weights(), before)
    assert 10 < len(errors) < 100 + (name == "m.keras")  # its checksums may catch them all
    assert all(name in error for error in errors)
