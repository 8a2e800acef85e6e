"""Exporting a model, and comparing what onnxruntime makes of it with the model itself."""

from functools import partial

import numpy as np
import pytest

import mirrored
from mirrored import tree

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


class Function(mirrored.Model):
    def __init__(self, function):
        super().__init__(name="function")
        self.function = function

    def call(self, inputs):
        return self.function(*inputs) if isinstance(inputs, list) else self.function(inputs)


def exported(model, folder, **options):
    """A function that runs the exported model on a nest of arrays. Its attribute `proto` is the ONNX model."""
    model.export(folder / "model.onnx", verbose=False, **options)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(folder / "model.onnx", settings, ["CPUExecutionProvider"])

    def run(x):
        pairs = zip(run.proto.graph.input, tree.flatten(x), strict=True)
        dtype_of = onnx.helper.tensor_dtype_to_np_dtype
        return session.run(None, {i.name: np.asarray(a, dtype_of(i.type.tensor_type.elem_type)) for i, a in pairs})

    run.proto = onnx.load(folder / "model.onnx")
    return run


def assert_agree(run, model, x, traced=False):
    call = partial(model, training=False)
    for got, wanted in zip(run(x), tree.flatten(mirrored.function(call)(x) if traced else call(x)), strict=True):
        np.testing.assert_allclose(got, np.asarray(wanted), rtol=1e-5, atol=1e-5, strict=True)


def op_types(graph):
    return {
        op_type
        for node in graph.node
        for op_type in (node.op_type, *(inner for each in node.attribute for inner in op_types(each.g)))
    }
