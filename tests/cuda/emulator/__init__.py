"""A GPU on the CPU, for tests: it runs the CUDA C that NVRTC compiled, as built by g++."""

from tests.cuda.emulator.device import EmulatedGPU, Fault

__all__ = ["EmulatedGPU", "Fault"]
