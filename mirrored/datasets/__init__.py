"""Data for examples and first experiments."""

from mirrored.datasets import cifar10, fashion_mnist, mnist

__all__ = ["cifar10", "fashion_mnist", "mnist"]


def __getattr__(name: str) -> object:
    hint = ""
    if name in ("boston_housing", "california_housing", "cifar100", "imdb", "reuters"):
        hint = f" It has {', '.join(__all__)}. Fetch other data with `utils.get_file`, and pass them as arrays."
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}.{hint}")
