from mirrored.graph.tensor import Array


class Storage:
    def __init__(self, value: Array) -> None:
        self.shape, self.dtype, self._host = value.shape, value.dtype.name, value

    def get(self) -> Array:
        return self._host

    def set(self, value: Array) -> None:
        self._host = value
