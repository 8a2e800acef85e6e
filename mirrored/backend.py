"""What scripts still take from `keras.backend`. The code that runs programs is in `mirrored.backends`."""

from mirrored import ops
from mirrored.config import backend, epsilon, floatx, image_data_format, set_image_data_format
from mirrored.omitted import explain_omitted
from mirrored.utils import clear_session
from mirrored.utils.tensors import is_float_dtype, is_int_dtype, is_keras_tensor, standardize_dtype

__all__ = [
    "backend",
    "clear_session",
    "epsilon",
    "floatx",
    "image_data_format",
    "is_float_dtype",
    "is_int_dtype",
    "is_keras_tensor",
    "set_image_data_format",
    "standardize_dtype",
]

__getattr__ = explain_omitted(
    __name__,
    {
        " ".join(ops.__all__): "Use the function of that name in `mirrored.ops`.",
        r"random_\w+": "Use `mirrored.random`.",
        "int_shape": "Use `x.shape`.",
        "get_value set_value eval": "Use a variable's `numpy` and `assign`.",
        "set_floatx set_epsilon": "For half precision, use `config.set_dtype_policy`. Pass `epsilon` to each layer.",
        "result_type": "Use `np.result_type`.",
        "get_uid": "Leave `name` out, and a layer gets a unique one.",
    },
)
