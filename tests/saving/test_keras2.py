"""Files from Keras 2 load with their optimizers, and keep their meaning when they are saved again."""

import copy
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mirrored import Input, Sequential, layers, load_model, models
from tests.saving import keras2_files as files
from tests.saving.keras2_files import dense, layer

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "old.h5"


def generations(path):
    """The model in the file, and what comes back from each of our formats."""
    model, again = load_model(path), [path.with_name("new.h5"), path.with_name("new.keras")]
    for name in again:
        model.save(name)
    return [model, *map(load_model, again), copy.deepcopy(model)]


@pytest.mark.parametrize(("version", "expected"), [("2.2.4", 0.7), ("2.15.0", 0.7), ("3.5.0", 2 / 3)])
def test_hard_sigmoid_has_the_slope_of_its_version(version, expected, path):
    files.write(path, [layer("Activation", "a", activation="hard_sigmoid")], (1,), version)
    model, *others = generations(path)
    described = json.dumps(files.functional((1,), [layer("Activation", "a", activation="hard_sigmoid")]).as_json())
    others += [models.clone_model(model), models.model_from_json(model.to_json())]
    for each in [model, *others]:
        assert_allclose(each(np.array([[-3.0], [1.0], [3.0]]))[:, 0], [0, expected, 1], atol=1e-6)
    assert_allclose(models.model_from_json(described)(np.array([[-2.5], [1.0], [2.5]]))[:, 0], [0, 0.7, 1], atol=1e-6)


def lstm(rng):
    shapes = {"kernel": (3, 8), "recurrent_kernel": (2, 8), "bias": (8,)}
    return {name: rng.normal(size=shape) for name, shape in shapes.items()}


def test_weights_that_probably_had_hard_gates_get_a_warning(path, rng):
    files.write(path, [layer("LSTM", "lstm", lstm(rng))])
    Sequential([Input((4, 3)), layers.LSTM(2, recurrent_activation="keras2_hard_sigmoid")]).load_weights(path)
    with pytest.warns(UserWarning, match="keras2_hard_sigmoid"):
        Sequential([Input((4, 3)), layers.LSTM(2)]).load_weights(path)


def test_cudnn_weights_load_into_an_lstm(path, rng):
    kernel, recurrent, bias = lstm(rng).values()
    stored = {"kernel": files.for_cudnn(kernel, 4), "recurrent_kernel": files.for_cudnn(recurrent, 4)}
    files.write(path, [layer("CuDNNLSTM", "cu_dnnlstm_1", stored | {"bias": np.hstack([bias - 1, np.ones(8)])})])
    (model := Sequential([Input((4, 3)), layers.LSTM(2)])).load_weights(path)
    for got, expected in zip(model.get_weights(), [kernel, recurrent, bias], strict=True):
        assert_allclose(got, expected, atol=1e-6)


def test_names_with_slashes_stay(path, rng):
    names = ["stem/dense", "stem/more", "stem/dense/kernel", "stem_more"]
    files.write(path, entries := [dense(name, rng) for name in names], (3,))
    for model in generations(path):
        for entry in entries:
            np.testing.assert_equal(model.get_layer(entry.name).get_weights(), list(entry.weights.values()))


def test_theano_flips_its_kernels(path):
    entry = layer("Conv1D", "c", {"kernel": [[[1]], [[10]]]}, filters=1, kernel_size=[2], use_bias=False)
    for model in generations(files.write(path, [entry], (2, 1), backend="theano")):
        assert model(np.array([[[1.0], [2.0]]])).item() == 12


@pytest.mark.parametrize(("version", "expected"), [("2.2.4", [0, 2, 4, 4]), ("2.4.0", [0, 1, 3, 4])])
def test_bilinear_upsampling(version, expected, path):
    files.write(path, [layer("UpSampling2D", "up", size=[1, 2], interpolation="bilinear")], (1, 2, 1), version)
    for model in generations(path):
        assert_allclose(np.ravel(model(np.reshape([0.0, 4.0], (1, 1, 2, 1)))), expected)


def test_a_merge_keeps_a_mask_that_only_one_input_has(path):
    merge = layer("Add", "add", node=[["mask", 0, 0, {}], ["x", 0, 0, {}]])
    files.write(path, [layer("Masking", "mask"), merge, layer("GlobalAveragePooling1D", "mean")], (2, 1), "2.15.0")
    for model in generations(path):
        assert model(np.array([[[3.0], [0.0]]])).item() == 6


def op(function, **keywords):
    return layer("TFOpLambda", "op", node=["x", 0, 0, keywords], function=function)


def graph_node(kind, constants, **attributes):
    return layer("TensorFlowOpLayer", "op", node_def={"op": kind, "attr": attributes}, constants=constants)


EVERYTHING = {"start": None, "stop": None, "step": None}


@pytest.mark.parametrize(
    ("entry", "function"),
    [
        (op("__operators__.add", y=["x", 0, 0], name=None), lambda x: x + x),
        (op("math.truediv", y=4.0), lambda x: x / 4),
        (op("math.reduce_mean", axis=[1], keepdims=True), lambda x: x.mean(1, keepdims=True)),
        (op("compat.v1.transpose", perm=[0, 2, 1]), lambda x: x.swapaxes(1, 2)),
        (op("reshape", shape={"class_name": "__tuple__", "items": [-1, 12]}), lambda x: x.reshape(-1, 12)),
        (op("linalg.matmul", b=["x", 0, 0], transpose_b=True), lambda x: x @ x.swapaxes(1, 2)),
        (op("clip_by_value", clip_value_min=0, clip_value_max=0.5), lambda x: x.clip(0, 0.5)),
        (op("nn.leaky_relu"), lambda x: np.maximum(x, 0.2 * x)),
        (op("slice", begin=[0, 1, 1], size=[-1, 2, -1]), lambda x: x[:, 1:3, 1:]),
        (op("split", num_or_size_splits=[-1, 1], axis=2), lambda x: x[..., :3]),
        (op("nn.max_pool1d", ksize=2, strides=1, padding="VALID"), lambda x: np.maximum(x[:, 1:], x[:, :-1])),
        (op("__operators__.getitem", slice_spec=[EVERYTHING, -1, None]), lambda x: x[:, -1, None]),
        (
            layer("TFOpLambda", "op", node=["_CONSTANT_VALUE", -1, 1.0, {"y": ["x", 0, 0]}], function="math.subtract"),
            lambda x: 1 - x,
        ),
        (
            layer("TFOpLambda", "op", node=[["x", 0, 0, {"axis": 1}]] * 2, function="concat"),
            lambda x: np.concatenate([x, x], 1),
        ),
        (graph_node("Mean", {"1": 1}, keep_dims={"b": True}), lambda x: x.mean(1, keepdims=True)),
        (graph_node("Sub", {"0": 2.0}), lambda x: 2 - x),
        (
            graph_node("StridedSlice", {"1": [0, 1], "2": [0, 2], "3": [1, 1]}, end_mask={"i": "1"}),
            lambda x: x[:, 1:2],
        ),
    ],
)
def test_layers_that_name_an_operation(entry, function, path, rng):
    x = rng.normal(size=(2, 3, 4))
    for model in generations(files.write(path, [entry], (3, 4), "2.9.0")):
        assert_allclose(model(x), function(x), atol=1e-6)


def test_a_reshape_to_the_size_of_a_tensor(path):
    size = layer("SlicingOpLambda", "size", node=["op", 0, 0, {"slice_spec": 0}], function="__operators__.getitem")
    flat = layer("TFOpLambda", "flat", node=["x", 0, 0, {"shape": [["size", 0, 0], -1]}], function="reshape")
    for model in generations(files.write(path, [op("compat.v1.shape"), size, flat], (3, 4), "2.9.0")):
        assert model(np.ones((5, 3, 4))).shape == (5, 12)


@pytest.mark.parametrize("entry", [op("io.read_file"), op("math.cumsum", reverse=True), graph_node("PyFunc", {})])
def test_any_other_operation_is_refused(entry, path):
    with pytest.raises(ValueError, match=r"'op'.*cannot be translated.*load_weights"):
        load_model(files.write(path, [entry], (3,), "2.9.0"))


# With the input 1 and the target 0, this one weight w has the loss w² and the gradient 2w.
WEIGHT = layer("Dense", "d", {"kernel": [[1]]}, units=1, use_bias=False)
ONE, ZERO = np.ones((1, 1), "float32"), np.zeros((1, 1), "float32")
ADAM = {"lr": 0.1, "beta_1": 0.5, "beta_2": 0.75, "epsilon": 0.0, "decay": 0.0, "amsgrad": False}
ADAM_STEP = 0.1 * (1 - 0.75**4) ** 0.5 / (1 - 0.5**4) * 1.5 / 2.5**0.5  # the fourth, from m = 1 and v = 2


def unnamed(*arrays):
    return {f"training/Adam/Variable{f'_{i}' if i else ''}:0": array for i, array in enumerate(arrays)}


@pytest.mark.parametrize(
    ("version", "kind", "options", "slots", "step"),
    [
        ("2.2.4", "SGD", {"lr": 0.1, "decay": 1e-6}, {"SGD/iterations:0": 10**6} | unnamed(ZERO), 0.1),
        ("2.2.4", "SGD", {"lr": 0.1, "momentum": 0.5}, {"SGD/iterations:0": 3} | unnamed(-ONE), 0.7),
        ("2.2.4", "SGD", {"lr": 0.1, "clipnorm": 1.0, "clipvalue": 0.5}, {}, 0.05),
        ("2.2.4", "Adam", ADAM, {"Adam/iterations:0": 3} | unnamed(ONE, 2 * ONE, np.zeros(1)), ADAM_STEP),
        ("2.9.0", "Adam", ADAM, {"Adam/iter:0": 3, "Adam/d/kernel/m:0": ONE, "Adam/d/kernel/v:0": 2 * ONE}, ADAM_STEP),
        ("2.2.4", "RMSprop", {"lr": 0.1, "rho": 0.5, "epsilon": 1.0}, unnamed(14 * ONE), 0.2 / (3 + 1)),
        ("2.2.4", "Adagrad", {"lr": 0.1, "epsilon": 1.0}, {}, 0.2 / (2 + 1)),
        ("2.2.4", "Nadam", {"lr": 0.1, "schedule_decay": 0.004, "epsilon": 0.0}, {}, 0.1056452),
    ],
)
def test_an_optimizer_takes_the_step_that_it_would_have(version, kind, options, slots, step, path):
    training = {"optimizer_config": {"class_name": kind, "config": options}}
    for model in generations(files.write(path, [WEIGHT], (1,), version, training=training, slots=slots)):
        model.train_on_batch(ONE, ZERO)
        assert 1 - model.get_weights()[0].item() == pytest.approx(step, rel=1e-5)


def test_unnamed_slots_reach_their_weights(path, rng):
    entries = [dense("a", rng), dense("frozen", rng, trainable=False), dense("b", rng)]
    shapes = [(3, 3), (3,)] * 2
    m, v = ([rng.random(shape, "float32") for shape in shapes] for _ in "mv")
    slots = {"Adam/iterations:0": 7} | unnamed(*m, *v, *np.zeros((4, 1)))
    training = {"optimizer_config": {"class_name": "Adam", "config": ADAM}}
    for model in generations(files.write(path, entries, (3,), training=training, slots=slots)):
        count, _, *state = (variable.numpy() for variable in model.optimizer.variables)
        np.testing.assert_equal([count, state[::2], state[1::2]], [7, m, v])


def test_slots_that_fit_nothing_are_reported(path):
    training = {"optimizer_config": {"class_name": "Adam", "config": ADAM}}
    files.write(path, [WEIGHT], (1,), training=training, slots=unnamed(np.ones(5), np.ones(5)))
    with pytest.warns(UserWarning, match="starts afresh"):
        load_model(path)


@pytest.mark.parametrize(
    ("version", "options", "training", "expected"),
    [
        ("2.2.4", {"activity_regularizer": {"class_name": "L1L2", "config": {"l1": 1}}}, {"loss": "mae"}, 0.4 + 2.8),
        ("2.4.0", {"activity_regularizer": {"class_name": "L1L2", "config": {"l1": 1}}}, {"loss": "mae"}, 0.4 + 1.4),
        ("2.2.4", {}, {"loss": "hinge"}, 0.6),
        ("2.4.0", {}, {"loss": "hinge"}, 0.9),
        ("2.2.4", {}, {"loss": "binary_crossentropy", "metrics": ["acc"]}, 0.5),
        ("2.2.4", {}, {"loss": ["binary_crossentropy"], "metrics": ["acc"]}, 0.5),
        ("2.4.0", {}, {"loss": "binary_crossentropy", "metrics": ["acc"]}, 1),
        ("2.2.4", {}, {"metrics": ["cosine_proximity"]}, -0.8),
        ("2.2.4", {}, {"metrics": ["kullback_leibler_divergence"]}, -np.log(0.8)),
    ],
)
def test_losses_and_metrics(version, options, training, expected, path):
    """`expected` is the last of the logs."""
    entry = layer("Dense", "d", {"kernel": [[0.8, 0.6]]}, units=2, use_bias=False, **options)
    training = training | {"optimizer_config": {"class_name": "SGD", "config": {"lr": 0.1}}}
    for model in generations(files.write(path, [entry], (1,), version, training=training)):
        logs = model.test_on_batch(np.ones((2, 1)), np.array([[1.0, 0.0]] * 2))
        assert np.ravel(logs)[-1] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("loss", ["mse", ["mse", "mse"], {"a": "mse", "b": "mse"}])
def test_a_flat_list_of_metrics_serves_every_output(loss, path, rng):
    graph = files.functional((3,), entries := [dense("a", rng), dense("b", rng)])
    graph.config["output_layers"].insert(0, ["a", 0, 0])
    training = {"loss": loss, "metrics": ["mae", "mse"], "optimizer_config": {"class_name": "SGD", "config": {}}}
    x = np.ones((1, 3))
    for model in generations(files.write(path, entries, model=graph, training=training)):
        assert {"a_mae", "a_mse", "b_mae", "b_mse"} <= model.test_on_batch(x, [x, x], return_dict=True).keys()


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("names", [["dense_7", "dense_8"], ["first", "second"]])
def test_a_nested_model_that_was_partly_frozen_loads_into_a_thawed_copy(names, whole, path, rng):
    entries = [dense(names[0], rng, trainable=False), dense(names[1], rng)]
    files.write(path, [files.sequential((3,), entries)], (3,) if whole else None)
    inner = Sequential([layers.Dense(3, name=None if "dense" in name else name) for name in names])
    (model := Sequential([Input((3,)), inner])).load_weights(path)
    np.testing.assert_equal(model.get_weights(), [array for entry in entries for array in entry.weights.values()])
