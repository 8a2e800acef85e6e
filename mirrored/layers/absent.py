"""What to do in place of the Keras layers that are left out."""

from mirrored.omitted import KERAS_BACKEND

# Keras needs TensorFlow or another framework for these, so running it on our back end would not help.
_ELSEWHERE = {
    r"HashedCrossing": "Join the columns into one column of strings, and use `Hashing`.",
    r"(Flax|Jax|TFSM)Layer|TorchModuleWrapper": "Write it as a subclass of `Layer`, with `mirrored.ops`.",
}
# Each gives what Keras's layer gives.
_EQUIVALENT = {
    r"Adaptive\w+Pooling\dD": f"{KERAS_BACKEND} Or use `ops.adaptive_average_pool` or `ops.adaptive_max_pool`.",
    r"Pipeline": "Use `Sequential`.",
    r"ThresholdedReLU": "Use `ReLU(threshold=...)`.",
}
_IN_KERAS = (
    r"ConvLSTM\dD \w+Spectrogram MaxNumBoundingBoxes Wrapper SpectralNormalization TernaryDense "
    r"Rand[A-Z]\w+ Random[A-Z]\w+ AugMix CutMix MixUp Mosaic Solarization AutoContrast \w*Equalization"
)

ADVICE = _ELSEWHERE | _EQUIVALENT | {_IN_KERAS: KERAS_BACKEND}
