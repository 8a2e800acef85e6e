"""What old cards cannot do."""

from mirrored.backends.cuda import libraries
from mirrored.compiler.program import Instruction
from mirrored.devices.device import Device

_OLDEST = (6, 0)
_CUDNN_WITHOUT_PASCAL_AND_VOLTA = 91100


def _described(device: Device) -> str:
    return f"{device.name} ({device.model}) has compute capability {device.capability[0]}.{device.capability[1]}"


def check_card(device: Device) -> None:
    if device.capability < _OLDEST:
        raise RuntimeError(
            f"{_described(device)}, which is too old: mirrored needs {_OLDEST[0]}.{_OLDEST[1]} (Pascal) or later. "
            "Hide it with `set_visible_devices` or MIRRORED_DEVICES, which may also be 'cpu'."
        )


def check_instruction(device: Device, instruction: Instruction) -> None:
    if device.capability < (8, 0) and instruction.op == "matmul" and instruction.inputs[0].dtype == "bfloat16":
        raise RuntimeError(
            f"{_described(device)}, and products in bfloat16 need 8.0. Use the 'mixed_float16' or 'float32' policy."
        )


def needs_own_convolution(device: Device, instruction: Instruction) -> bool:
    """Whether this is a convolution that cuDNN cannot do on this card."""
    if not instruction.op.startswith("conv") or device.capability >= (8, 0):
        return False
    if instruction.inputs[0].dtype == "bfloat16":
        return True
    return device.capability < (7, 5) and libraries.cudnn().version() >= _CUDNN_WITHOUT_PASCAL_AND_VOLTA
