"""Layers, losses and a regularizer that compute what their namesakes did in Keras 2.

Only loading a file makes them. Configs call them "Keras2>Add" and so on, so a model that is saved again keeps its
meaning, and Keras 3 refuses it where it would compute something else.
"""

from functools import reduce
from typing import Any

from mirrored import layers, losses, ops, regularizers, tree
from mirrored.graph.shapes import identity
from mirrored.graph.tensor import Tensor
from mirrored.layers.layer import catalog
from mirrored.layers.masks import aligned
from mirrored.layers.merging import Merge
from mirrored.losses.loss import catalog as loss_catalog
from mirrored.serialization import KERAS_2

# The layers whose handling of masks differs from Keras 3's in every version of Keras 2.
MASKING_OTHERWISE = (
    *("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate"),
    *("Identity", "Normalization", "Rescaling", "Reshape"),
)
_EARLY = "EarlyKeras2"


def name(kind: str, early: bool = False) -> str:
    return f"{_EARLY if early else KERAS_2}>{kind}"


class _Merge(Merge):
    """Keras 2's merge: masked steps are merged like any other, and the output's mask is the AND of the inputs'."""

    def call(self, inputs: Any) -> Tensor:
        return super().call([_copy(x, None) for x in inputs])

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        masks = [each for each in mask or () if each is not None]
        return reduce(ops.logical_and, masks) if masks else None


@catalog.add_variant(KERAS_2)
class Add(_Merge, layers.Add): ...


@catalog.add_variant(KERAS_2)
class Subtract(_Merge, layers.Subtract): ...


@catalog.add_variant(KERAS_2)
class Multiply(_Merge, layers.Multiply): ...


@catalog.add_variant(KERAS_2)
class Average(_Merge, layers.Average): ...


@catalog.add_variant(KERAS_2)
class Maximum(_Merge, layers.Maximum): ...


@catalog.add_variant(KERAS_2)
class Minimum(_Merge, layers.Minimum): ...


@catalog.add_variant(KERAS_2)
class Concatenate(layers.Concatenate):
    """Keras 2's version: when joining features, the output's mask is the AND of the inputs'."""

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if mask is None or self.axis % inputs[0].ndim != inputs[0].ndim - 1:
            return super().compute_mask(inputs, mask)
        steps = [ops.all(aligned(each, x), -1) for x, each in zip(inputs, mask, strict=True) if each is not None]
        return reduce(ops.logical_and, steps)


class _EndingMasks(layers.Layer):
    """A mixin for layers that did not propagate masks in Keras 2."""

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        return tree.map_structure(lambda y: _copy(y, None), super()._run(*args, **kwargs))


@catalog.add_variant(KERAS_2)
class Identity(_EndingMasks, layers.Identity): ...


@catalog.add_variant(KERAS_2)
class Normalization(_EndingMasks, layers.Normalization): ...


@catalog.add_variant(KERAS_2)
class Rescaling(_EndingMasks, layers.Rescaling): ...


@catalog.add_variant(KERAS_2)
class Reshape(_EndingMasks, layers.Reshape): ...


@catalog.add_variant(KERAS_2)
class Softmax(layers.Softmax):
    """Before 2.4, it passed a mask on without applying it."""

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        return super().call(inputs)


@catalog.add_variant(KERAS_2)
class Bidirectional(layers.Bidirectional):
    """In the standalone package, a masked step repeats the last output, and is not zero."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.forward_layer.zero_output_for_mask = self.backward_layer.zero_output_for_mask = False


@catalog.add_variant(KERAS_2)
class MultiHeadAttention(layers.MultiHeadAttention):
    """Keras 2's version: inputs keep their masks for later layers, and a masked query attends uniformly."""

    _reads_masks = True

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in tree.flatten((args, kwargs)) if isinstance(x, Tensor)]
        copies = {id(x): _copy(x, x.mask if self._reads_masks else None) for x in tensors}
        own_args, own_kwargs = tree.map_structure(lambda x: copies.get(id(x), x), (args, kwargs))
        outputs = super()._run(*own_args, **own_kwargs)
        given = dict(zip(("query", "value"), args, strict=False)) | kwargs
        mask = getattr(given["query"], "mask", None) if self._reads_masks else None
        if mask is None or mask.ndim != 2:
            return outputs
        y, *scores = tree.flatten(outputs)
        blind = self.output_dense(ops.mean(self.value_dense(_copy(given["value"], None)), 1, keepdims=True))
        return tree.pack_like(outputs, [_copy(ops.where(aligned(mask, y), y, blind), mask), *scores])


class EarlyMultiHeadAttention(MultiHeadAttention):
    """Before 2.10, it neither applied its inputs' masks nor passed one on."""

    _reads_masks = False


EarlyMultiHeadAttention.__name__ = "MultiHeadAttention"  # files find a layer's weights by the name of its class
catalog.add_variant(_EARLY)(EarlyMultiHeadAttention)


def _copy(x: Tensor, mask: Tensor | None) -> Tensor:
    copy = identity(x)
    copy.mask = mask
    return copy


@catalog.add_variant(KERAS_2)
class UpSampling2D(layers.UpSampling2D):
    """The standalone package's bilinear upsampling starts at the first pixel, and not half a pixel before it."""

    def call(self, inputs: Tensor) -> Tensor:
        x = ops.cast(inputs, self.compute_dtype)
        rows = 2 if self.data_format == "channels_first" else 1
        return _stretched(_stretched(x, rows, self.size[0]), rows + 1, self.size[1])


def _stretched(x: Tensor, axis: int, factor: int) -> Tensor:
    """After each pixel, `factor - 1` more on the straight line to the next."""
    before = (slice(None),) * axis
    following = ops.concatenate([x[(*before, slice(1, None))], x[(*before, slice(-1, None))]], axis)
    shares = ops.cast(ops.reshape(ops.arange(factor) / factor, (factor,) + (1,) * (x.ndim - axis - 1)), x.dtype)
    line = ops.expand_dims(x, axis + 1) + ops.expand_dims(following - x, axis + 1) * shares
    return ops.reshape(line, (*x.shape[:axis], x.shape[axis] * factor, *x.shape[axis + 1 :]))


@catalog.add_variant(KERAS_2)
class Resizing(layers.Resizing):
    """Integers become floats, and are not rounded."""

    def call(self, inputs: Tensor) -> Tensor:
        return super().call(ops.cast(inputs, "float32"))


@regularizers.catalog.add_variant(KERAS_2)
class BatchSum(regularizers.Regularizer):
    """Undoes the division by the batch size that a layer applies to its activity penalty."""

    def __init__(self, regularizer: Any) -> None:
        self.regularizer = regularizers.get(regularizer)

    def __call__(self, x: Any) -> Any:
        return self.regularizer(x) * len(x)


@loss_catalog.add_variant(KERAS_2)
def hinge(y_true: Any, y_pred: Any) -> Tensor:
    """Before 2.3, labels of 0 and 1 were not turned into -1 and 1."""
    return ops.mean(_margin(y_true, y_pred), -1)


@loss_catalog.add_variant(KERAS_2)
def squared_hinge(y_true: Any, y_pred: Any) -> Tensor:
    return ops.mean(ops.square(_margin(y_true, y_pred)), -1)


def _margin(y_true: Any, y_pred: Any) -> Tensor:
    return ops.maximum(1 - y_true * y_pred, 0)


@loss_catalog.add_variant(KERAS_2)
def cosine_proximity(y_true: Any, y_pred: Any) -> Tensor:
    """Minus the cosine, also as a metric."""
    return losses.cosine_similarity(y_true, y_pred)


@loss_catalog.add_variant(KERAS_2)
def mean_cosine_proximity(y_true: Any, y_pred: Any) -> Tensor:
    """Before 2.0.9, the product was averaged and not summed."""
    return cosine_proximity(y_true, y_pred) / y_pred.shape[-1]
