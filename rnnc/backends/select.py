"""Which backend runs a call, and why."""

from functools import cache
from importlib.util import find_spec

import torch

from rnnc.backends.runner import Runner
from rnnc.backends.torch.run import TorchRunner, warn_of_fallback
from rnnc.errors import BackendError, suggest
from rnnc.passes.launch import Launch
from rnnc.passes.plan import Arithmetic
from rnnc.passes.split_gates import Unplannable

BACKENDS = ("auto", "triton", "gluon", "cpu", "torch")
PRECISIONS = ("auto", "ieee")


def check_choice(what: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise BackendError(f"there is no {what} {value!r}: {suggest(str(value), choices)}")
    return value


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def uses_tf32(precision: str, dtype: torch.dtype) -> bool:
    """Whether float32 products may round their operands, which follows the switch that nn.LSTM follows."""
    if precision == "ieee" or dtype is not torch.float32:
        return False
    return torch._C._get_fp32_precision_getter("cuda", "rnn") == "tf32"  # torch.backends takes microseconds to find it


def triton_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"the Triton kernels do not compute in {dtype_name(dtype)}"
    if find_spec("triton") is None:
        return "Triton is not installed"
    from rnnc.backends.triton.launcher import interpreted

    return None if interpreted() else _device_obstacle(device)


def _device_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"Triton needs a CUDA device, or TRITON_INTERPRET=1, and the model is on {device}"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the Triton kernels need an NVIDIA GPU of compute capability 8.0 or newer"
    return None


def _gluon_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if obstacle := triton_obstacle(device, dtype):
        return obstacle
    from rnnc.backends.triton.launcher import interpreted

    return "Gluon has no interpreter" if interpreted() else None


def _cpu_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return f"the model is on {device}"
    if dtype is not torch.float32:
        return f"the native CPU code computes in float32, not in {dtype_name(dtype)}"
    from rnnc.backends.cpu import machine

    return None if machine.host() else "the native CPU code needs AVX2 or NEON"


def _preferred(device: torch.device, dtype: torch.dtype) -> str:
    if device.type != "cuda":
        return "cpu"
    if _gluon_obstacle(device, dtype):
        return "triton"
    from rnnc.backends.triton.run import describe_device

    return "gluon" if describe_device(device).is_hopper else "triton"


@cache
def choose(requested: str, device: torch.device, dtype: torch.dtype) -> tuple[str, str]:
    """The backend and the reason for it."""
    backend = requested if requested != "auto" else _preferred(device, dtype)
    obstacles = {"triton": triton_obstacle, "gluon": _gluon_obstacle, "cpu": _cpu_obstacle}
    obstacle = obstacles[backend](device, dtype) if backend in obstacles else None
    if obstacle is None:
        return backend, f"the model is {dtype_name(dtype)} on {device}" if requested == "auto" else "it was asked for"
    if requested != "auto":
        raise BackendError(f"backend={requested!r} cannot run: {obstacle}")
    return "torch", obstacle


class Runners:
    """The runners of one launch, each built when a call first needs it."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self._built: dict[tuple[object, ...], tuple[Runner, str]] = {}

    def get(self, requested: str, precision: str, like: torch.Tensor) -> tuple[Runner, str]:
        """The runner for calls like this one, and a sentence on why."""
        device, dtype, shape = like.device, like.dtype, like.shape
        backend, reason = choose(requested, device, dtype)
        if not shape[0] * shape[1]:
            backend, reason = "torch", "the input is empty"
        batch = shape[1 - self.launch.time_axis] if backend in ("triton", "gluon") else 0
        key = (backend, reason, batch, device, dtype, backend != "cpu" and uses_tf32(precision, dtype))
        if key not in self._built:
            self._built[key] = self._build(*key)
        return self._built[key]

    def _build(
        self, backend: str, reason: str, batch: int, device: torch.device, dtype: torch.dtype, tf32: bool
    ) -> tuple[Runner, str]:
        arithmetic = Arithmetic(dtype_name(dtype), ieee=dtype is torch.float32 and not tf32)
        try:
            if backend == "cpu":
                from rnnc.backends.cpu.run import CpuRunner

                return CpuRunner(self.launch), f"cpu, because {reason}"
            if backend in ("triton", "gluon"):
                from rnnc.backends.triton.run import TritonRunner

                runner = TritonRunner(self.launch, batch, device, arithmetic, backend == "gluon")
                return runner, f"{backend}, because {reason}"
        except Unplannable as error:
            reason = str(error)
            warn_of_fallback(reason)
        return TorchRunner(self.launch, device.type == "cuda" and arithmetic.ieee), f"torch, because {reason}"
