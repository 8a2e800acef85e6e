import io

import numpy as np
import pytest

import mirrored
from mirrored import layers, mixed_precision, utils


def test_to_categorical():
    np.testing.assert_array_equal(utils.to_categorical([[2], [0]]), [[0, 0, 1], [1, 0, 0]])
    np.testing.assert_array_equal(utils.to_categorical(mirrored.ops.convert_to_tensor([[1], [0]]), 2), [[0, 1], [1, 0]])
    assert utils.to_categorical(np.zeros((2, 3)), 5).shape == (2, 3, 5)
    with pytest.raises(ValueError, match=r"Label -1 .* \[0, 3\)"):
        utils.to_categorical([2, -1])


def test_pad_sequences():
    sequences = [[1, 2, 3], [4], []]
    assert utils.pad_sequences(sequences).tolist() == [[1, 2, 3], [0, 0, 4], [0, 0, 0]]
    assert utils.pad_sequences(sequences, 2, padding="post", value=9).tolist() == [[2, 3], [4, 9], [9, 9]]
    assert utils.pad_sequences(sequences, 2, truncating="post").tolist() == [[1, 2], [0, 4], [0, 0]]
    with pytest.raises(ValueError, match="list of sequences"):
        utils.pad_sequences([1, 2])


def test_normalize_leaves_zeros():
    for x in (np.array([[3.0, 4], [0, 0]]), mirrored.ops.convert_to_tensor([[3.0, 4], [0, 0]])):
        np.testing.assert_allclose(utils.normalize(x), [[0.6, 0.8], [0, 0]], rtol=1e-6)


@pytest.mark.parametrize("parts", [(1, None, None), ((1, 2), None, None), (1, 2, None), (1, 2, 3)])
def test_packing_is_undone_by_unpacking(parts):
    assert utils.unpack_x_y_sample_weight(utils.pack_x_y_sample_weight(*parts)) == parts


def test_clear_session_restarts_names_and_the_policy():
    mixed_precision.set_global_policy("mixed_float16")
    layers.Dense(1)
    utils.clear_session(free_memory=False)
    assert (layers.Dense(1).name, mixed_precision.global_policy().name) == ("dense", "float32")


def test_what_is_left_out_names_the_alternative():
    with pytest.raises(AttributeError, match="PyDataset"):
        _ = utils.audio_dataset_from_directory
    with pytest.raises(AttributeError, match="get_file"):
        _ = mirrored.datasets.reuters


def test_time_series_windows_and_their_targets():
    series = np.arange(20)
    options = {"sequence_stride": 4, "sampling_rate": 2, "batch_size": 2, "start_index": 1, "end_index": 14}
    dataset = utils.timeseries_dataset_from_array(series, -series, 3, **options)
    assert [(x.tolist(), y.tolist()) for x, y in dataset] == [([[1, 3, 5], [5, 7, 9]], [-1, -5]), ([[9, 11, 13]], [-9])]
    assert utils.timeseries_dataset_from_array(series, None, 2, batch_size=None)[-1].tolist() == [18, 19]
    with pytest.raises(ValueError, match="no window"):
        utils.timeseries_dataset_from_array(series, None, 21)
    with pytest.raises(AttributeError, match="PyDataset"):
        dataset.filter(bool)


@pytest.mark.parametrize("shuffle", [False, True])
def test_fit_takes_each_window_once_an_epoch_and_shuffles_only_if_the_data_set_does(shuffle):
    class Echo(mirrored.Model):
        def train_step(self, data):
            return {"starts": data[0][:, 0], "targets": data[1]}

    model, seen = Echo(), []
    model.compile()
    dataset = utils.timeseries_dataset_from_array(np.arange(21), np.arange(21), 2, batch_size=4, shuffle=shuffle)
    note = mirrored.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(list(logs.values())))
    model.fit(dataset, epochs=2, verbose=0, callbacks=[note])
    starts, targets = np.concatenate(seen, axis=1).reshape(2, 2, 20)
    np.testing.assert_array_equal(starts, targets)
    assert (np.sort(starts) == np.arange(20)).all()
    assert (starts == np.arange(20)).all() == (starts[0] == starts[1]).all() == (not shuffle)


def test_the_inputs_behind_a_tensor():
    a, b, _ = (mirrored.Input((2,)) for _ in range(3))
    x = layers.Dense(2)(b) + a
    for _ in range(40):  # a walk of every path would never end
        x = x * x
    assert [source.name for source in utils.get_source_inputs(x)] == [b.name, a.name]
    assert utils.get_source_inputs(a)[0] is a
    assert (utils.is_keras_tensor(x), utils.is_keras_tensor(mirrored.ops.ones(2))) == (True, False)


def test_a_progbar_weighs_values_by_their_steps(capsys):
    bar = utils.Progbar(4, stateful_metrics=["rate"], unit_name="sample")
    bar.add(3, [("loss", 1.0), ("rate", 0.5)])
    bar.update(4, [("loss", mirrored.ops.convert_to_tensor(5.0)), ("rate", 0.25), ("phase", "warm")])
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("4/4 - ")
    assert line.endswith("/sample) - loss: 2.0000 - rate: 0.2500 - phase: warm")
    for verbose in 0, 2:
        bar = utils.Progbar(None, verbose=verbose, stateless_metrics=["mean"])
        bar.update(1, [("mean", 1), ("last", 1)])
        bar.update(2, [("mean", 2), ("last", 2)], finalize=True)
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("2/? - ")
    assert line.endswith("mean: 1.5000 - last: 2")


def test_a_progbar_is_redrawn_in_a_notebook_unless_that_is_turned_off(monkeypatch):
    def output():
        monkeypatch.setattr("sys.stdout", stream := type("Out", (io.StringIO,), {"__module__": "ipykernel"})())
        bar = utils.Progbar(2, width=4, interval=0)
        bar.add(1)
        bar.add(1)
        return stream.getvalue()

    assert [line[:10] for line in output().split("\r")] == ["", "1/2 [==  ]", "2/2 [====]"]
    utils.disable_interactive_logging()
    try:
        assert not utils.is_interactive_logging_enabled()
        assert output().startswith("2/2 - ")
    finally:
        utils.enable_interactive_logging()
