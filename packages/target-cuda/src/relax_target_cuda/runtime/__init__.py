"""Running compiled kernels on a device.

A *segment* is the kernels between two branches of a program, and a *step* is one call of a kernel in it.

    runner        what the VM calls. Begin here.
    direct        a shortcut past the VM's interpreter, for programs of one segment
    replay        launches a segment as one CUDA graph
    geometry      works out its sizes, and which of them a graph fixes
    program       loads the kernels, and turns a step into launches
    checks        finds out whether a kernel met a bad index
    tensor        tensors in the GPU's memory
    driver        all that these ask of a device; `cupy_driver` does it on a real one
"""
