import numpy as np
import pytest
from numpy.testing import assert_allclose

from mirrored import metrics, ops
from tests.helpers import compiled


@pytest.mark.parametrize("count", [1, 3])
def test_compiled_updates_accumulate_over_uneven_batches(rng, backend, count):
    scores, labels = rng.random((9, 4, 3), "float32"), rng.integers(3, size=(9, 4), dtype="int32")
    weights, mask = rng.random(9, "float32"), rng.random((9, 4)) < 0.7
    metric = metrics.SparseCategoricalAccuracy()

    def update(labels, scores, weights, mask):
        scores.mask = mask
        return metric(labels, scores, weights)

    for rows in slice(7), slice(7, 9):
        result = compiled(update, labels[rows], scores[rows], weights[rows], mask[rows], backend=backend, count=count)
    assert_allclose(result, np.average(scores.argmax(-1) == labels, weights=weights[:, None] * mask), rtol=1e-5)
    assert metric.result() == result
    metric.reset_state()
    assert metric.result() == 0


def test_sums_do_not_stall():
    total, mean = metrics.Sum(), metrics.Mean()
    total.update_state(2.0**24)
    mean.update_state(0.0, sample_weight=2**24)
    for _ in range(4):
        total.update_state(1.0)
        mean.update_state(1.0)
    assert float(total.result()) == float(mean.count) == 2**24 + 4


def test_a_users_metric_resets_the_metrics_that_it_holds():
    class Spread(metrics.Metric):
        def __init__(self):
            super().__init__()
            self.largest = self.add_weight(name="largest", initializer="zeros")
            self.parts = {"mean": metrics.Mean()}

        def update_state(self, values):
            self.largest.assign(ops.maximum(self.largest, ops.max(values)))
            self.parts["mean"].update_state(values)

        def result(self):
            return self.largest - self.parts["mean"].result()

    metric = Spread()
    assert (metric.name, compiled(metric, np.array([1, 2, 6], "float32"), count=2)) == ("spread", 3)
    metric.reset_state()
    assert [float(variable) for variable in metric.variables] == [0, 0, 0]


def test_binary_accuracy_is_strict_and_takes_flat_targets():
    assert metrics.BinaryAccuracy()([1, 0, 1, 1], [[0.5], [0.5], [0.6], [0.9]]) == 0.75


def test_accuracies_name_the_one_that_fits():
    with pytest.raises(ValueError, match="use 'categorical_accuracy'"):
        metrics.SparseCategoricalAccuracy()(np.eye(3), np.eye(3))
    with pytest.raises(ValueError, match="use 'sparse_categorical_accuracy'"):
        metrics.CategoricalAccuracy()([0, 1, 2], np.eye(3))


def test_configs_round_trip():
    wrapper = metrics.MeanMetricWrapper(metrics.binary_accuracy, name="hits", threshold=0.8)
    for metric in wrapper, metrics.BinaryAccuracy("hits", threshold=0.8):
        again = metrics.deserialize(metrics.serialize(metric))
        assert (again.name, float(again([[0], [1]], [[0.7], [0.9]]))) == ("hits", 1)
    assert metrics.MeanMetricWrapper("mean_absolute_error")([[1.0]], [[3.0]]) == 2
