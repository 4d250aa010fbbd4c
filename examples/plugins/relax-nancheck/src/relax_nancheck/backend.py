"""A target for debugging: it stops at the first kernel that makes a NaN of finite numbers.

With the option `-inf=1`, an infinity counts too.
"""

from dataclasses import dataclass, field

import numpy as np

from relax import te
from relax.errors import ExecutionError
from relax.runtime import Backend, Code, HostRunner, Launch


@dataclass
class Kernels(Code):
    functions: list[te.PrimFunc] = field(default_factory=list)


class NanCheckBackend(Backend):
    options = ("inf",)

    def __init__(self, target, weights):
        super().__init__(target, weights)
        self.numbers = {}

    def add_kernel(self, name, func, constants):
        number = self.numbers.setdefault(func, len(self.numbers))
        return Launch(number, inputs=range(len(func.inputs)), scalars=func.symbols)

    def finish(self):
        return Kernels(meta={"inf": self.target.options.get("inf", "0") != "0"}, functions=list(self.numbers))

    @classmethod
    def load(cls, exe, device):
        return NanCheckRunner(exe, device)


class NanCheckRunner(HostRunner):
    def __init__(self, exe, device):
        super().__init__(exe, device)
        self.code = exe.code

    def run_kernel(self, kernel, buffers, scalars):
        func = self.code.functions[kernel]
        inputs, outputs = buffers[: len(func.inputs)], buffers[len(func.inputs) :]
        results = te.evaluate(func.outputs, dict(zip(func.inputs, inputs)), dict(zip(func.symbols, scalars)))
        for output, result in zip(outputs, results):
            output[...] = result
            faults = ~np.isfinite(output) if self.code.meta["inf"] else np.isnan(output)
            if faults.any() and all(np.isfinite(array).all() for array in inputs):
                where = tuple(np.argwhere(faults)[0].tolist())
                # The runner puts the kernel's name in front.
                raise ExecutionError(f"finite inputs give {output[where]} at {where}")
