"""What to do in place of the Keras layers that are left out."""

ADVICE = {
    r"HashedCrossing": "Join the columns into one column of strings, and use `Hashing`.",
    r"ConvLSTM\dD": "Use `TimeDistributed(Conv2D(...))` followed by `LSTM`, or `RNN` with a cell of your own.",
    r"Adaptive\w+Pooling\dD": "Use a global pool, or a pool whose `pool_size` gives the size that you want.",
    r"Group(ed)?QueryAttention": "Use `MultiHeadAttention`, or `ops.dot_product_attention` with fewer key heads.",
    r"\w+Spectrogram": "Compute the spectrograms before `fit`, for example with `scipy.signal`.",
    r"MaxNumBoundingBoxes": "Pad the boxes to one count before `fit`.",
    r"Pipeline": "Use `Sequential`.",
    r"ThresholdedReLU": "Use `ReLU(threshold=...)`.",
    r"Rand[A-Z]\w+|Random[A-Z]\w+|AugMix|CutMix|MixUp|Mosaic|Solarization|AutoContrast|\w*Equalization": (
        "Write it as a `Layer` with `ops.image` and `mirrored.random`, or augment the batches before `fit` gets them."
    ),
    r"(Flax|Jax|TFSM)Layer|(TorchModule)?Wrapper|SpectralNormalization|ReversibleEmbedding|TernaryDense": (
        "Write it as a subclass of `Layer`, with `mirrored.ops`."
    ),
}
