"""Keras's LSTM and GRU as fused recurrences, against the same layers when they run their cells."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from mirrored import GradientTape
from mirrored.graph.subgraph import all_nodes
from mirrored.graph.trace import current_trace
from tests.helpers import compiled

LAYERS = {
    "lstm": lambda **fused: layers.LSTM(3, return_state=True, go_backwards=True, **fused),
    "zeroed": lambda **fused: layers.LSTM(3, "relu", use_bias=False, zero_output_for_mask=True, **fused),
    "gru": lambda **fused: layers.GRU(3, return_sequences=True, return_state=True, dropout=0.3, seed=1, **fused),
    "both ways": lambda **fused: layers.Bidirectional(layers.GRU(3, return_sequences=True, **fused)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_fused_layer_matches_its_cell(name, rng):
    x, mask, results = rng.normal(size=(5, 4, 2)).astype("float32"), rng.random((5, 4)) < 0.6, []

    def gradients(x, mask):
        with GradientTape() as tape:
            outputs = keras.tree.flatten(layer(x, mask=mask, training=True))
            loss = sum(ops.sum(ops.sin(y + 1)) for y in outputs)
        assert any(node.op.name == "recurrence" for node in all_nodes(current_trace().nodes)) == bool(use_cudnn)
        return [*outputs, *tape.gradient(loss, [x, *layer.trainable_weights])]

    for use_cudnn in (False, "auto"):
        layer = LAYERS[name](use_cudnn=use_cudnn)
        for inner in layer._flatten_layers():  # Bidirectional's copies are made without it
            inner.use_cudnn = use_cudnn
        layer.build(x.shape)
        layer.set_weights([np.random.default_rng(1).normal(size=w.shape) / 2 for w in layer.weights])
        results.append(compiled(gradients, x, mask))
    for wanted, found in zip(*results, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_use_cudnn_insists_on_the_fused_form():
    x = np.ones((2, 3, 4), "float32")
    assert layers.LSTM(2, use_cudnn=True)(x).shape == (2, 2)
    with pytest.raises(ValueError, match="use_cudnn=True"):
        layers.GRU(2, reset_after=False, use_cudnn=True)(x)
