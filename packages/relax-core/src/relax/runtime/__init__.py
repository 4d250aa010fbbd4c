"""Executables, the virtual machine, and the interface that targets implement."""

from relax.runtime.executable import Executable
from relax.runtime.memory import WeightStore
from relax.runtime.numpy_target import HostRunner
from relax.runtime.target import Backend, Code, Device, Launch, Runner, Target, cpu
from relax.runtime.values import ShapeTuple, Tensor, from_dlpack, tensor
from relax.runtime.vm import VirtualMachine

__all__ = [
    "Backend",
    "Code",
    "Device",
    "Executable",
    "HostRunner",
    "Launch",
    "Runner",
    "ShapeTuple",
    "Target",
    "Tensor",
    "VirtualMachine",
    "WeightStore",
    "cpu",
    "from_dlpack",
    "tensor",
]
