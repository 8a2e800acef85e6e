"""What has a name is matched by that name, and an ambiguous list is refused."""

from collections import namedtuple

import numpy as np
import pandas as pd
import pytest

from mirrored import Input, Model, layers, losses
from mirrored.models import clone_model, load_model

PRICE, COST = np.array([[10.0]]), np.array([[3.0]])
Swapped = namedtuple("Swapped", "cost price")


def margin(arrange=lambda **inputs: inputs):
    price, cost = Input((1,), name="price"), Input((1,), name="cost")
    return Model(arrange(price=price, cost=cost), price - cost)


@pytest.mark.parametrize("run", [Model.__call__, Model.predict_on_batch])
def test_a_list_for_a_dict_of_inputs(run):
    with pytest.raises(ValueError, match=r"\['price', 'cost'\].*ambiguous"):
        run(margin(), [PRICE, COST])
    with pytest.raises(ValueError, match="ambiguous"):
        run(margin(lambda **inputs: {"shop": inputs}), {"shop": [PRICE, COST]})
    assert run(margin(lambda price, cost: {"cost": cost, "price": price}), [COST, PRICE]).item() == 7


def test_a_model_takes_the_list_of_its_own_inputs(tmp_path):
    inner = margin()
    outer = Model(inner.inputs, inner(inner.inputs))
    outer.save(tmp_path / "m.keras")  # its config has the list, as those of the first release may
    for model in (outer, load_model(tmp_path / "m.keras"), clone_model(outer)):
        assert model([COST, PRICE]).item() == 7


def test_a_list_in_sorted_order_will_do_where_only_that_fits():
    prices, cost = Input((2,)), Input((1,))
    model = Model({"prices": prices, "cost": cost}, prices - cost)
    assert model.predict_on_batch([COST, np.array([[10, 5]])]).tolist() == [[7, 2]]
    with pytest.raises(ValueError, match="ambiguous"):
        model([np.array([[10, 5]]), COST])


@pytest.mark.parametrize("arrange", [lambda **inputs: inputs, lambda price, cost: [price, cost]])
@pytest.mark.parametrize(
    "x",
    [{"cost": COST, "price": PRICE}, Swapped(COST, PRICE), [{"cost": COST, "price": PRICE}]],
)
def test_inputs_go_by_name(arrange, x):
    model = margin(arrange)
    assert model(x).item() == model.predict_on_batch(x).item() == 7


def test_the_columns_of_a_frame_go_by_name():
    frame = pd.DataFrame({"note": ["-"], "cost": [3], "price": [10]})
    assert margin(lambda price, cost: [price, cost]).predict_on_batch(frame).item() == 7


def test_inner_dicts_must_have_the_declared_keys():
    with pytest.raises(ValueError, match=r"\['cost'\] are missing"):
        margin(lambda **inputs: [inputs])([{"price": PRICE, "tax": COST}])


def test_a_clone_takes_its_inputs_by_name():
    inputs = {"price": Input((1,)), "cost": Input((1,))}
    clone = clone_model(margin(lambda price, cost: [price, cost]), inputs)
    assert clone({"price": PRICE, "cost": COST}).item() == 7


def two_outputs(arrange=lambda **outputs: outputs):
    x = Input((1,))
    return Model(x, arrange(price=layers.Rescaling(10, name="price")(x), cost=layers.Rescaling(3, name="cost")(x)))


@pytest.mark.parametrize(
    ("options", "data"),
    [
        ({"loss": ["mse", "mae"]}, {}),
        ({"loss": [losses.Huber(1), losses.Huber(2)]}, {}),
        ({"loss_weights": [1, 2]}, {}),
        ({"metrics": ["mse", "mae"]}, {}),
        ({}, {"y": [PRICE, COST]}),
        ({}, {"sample_weight": [np.ones(1), np.zeros(1)]}),
    ],
)
def test_a_list_for_a_dict_of_outputs_gets_a_warning(options, data):
    model = two_outputs()
    model.compile(**{"loss": "mse"} | options)
    with pytest.warns(UserWarning, match=f"list as `{next(iter(options | data))}` is ambiguous"):
        model.test_on_batch(np.ones((1, 1)), **{"y": {"price": PRICE, "cost": COST}} | data)


@pytest.mark.parametrize(
    "arrange",
    [lambda **outputs: outputs, lambda price, cost: [price, cost], namedtuple("Outputs", "price cost")],
)
def test_targets_go_by_name(arrange):
    model = two_outputs(arrange)
    model.compile(loss=["mse", "mse"], metrics=[["mae"], ["mae"]])  # the order of like entries does not matter
    assert set(model.test_on_batch(np.ones((1, 1)), Swapped(COST, PRICE))) == {0}


def test_a_list_for_a_dict_of_outputs_is_in_sorted_order():
    model = two_outputs()
    model.compile(loss=["mse", "mae"])
    with pytest.warns(UserWarning, match="ambiguous"):
        logs = model.test_on_batch(np.ones((1, 1)), {"price": 0 * PRICE, "cost": 0 * COST}, return_dict=True)
    assert (logs["cost_loss"], logs["price_loss"]) == (9, 10)


def test_one_name_cannot_stand_for_two_targets():
    x = Input((1,))
    model = Model(x, layers.Lambda(lambda x: [x, -x], name="both")(x))
    model.compile(loss="mse")
    with pytest.raises(ValueError, match="Several outputs are named 'both'"):
        model.test_on_batch(PRICE, {"both": COST})


def test_tuples_survive_a_config():
    model = two_outputs(lambda price, cost: (price, [cost]))
    outputs = Model.from_config(model.get_config())(PRICE)
    assert (type(outputs), type(outputs[1]), outputs[1][0].item()) == (tuple, list, 30)
