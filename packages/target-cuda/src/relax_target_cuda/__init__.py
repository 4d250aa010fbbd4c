"""The NVIDIA GPU target. Users name it as `target="cuda"`, and import nothing from here.

`backend` takes each kernel through these steps:

    schedule/   decides what each thread of each launch does, in the IR that `statements` extends
    emit/       prints that as CUDA C, which calls the functions of `prelude.cuh` and `hopper.cuh`
    nvrtc       compiles it
    runtime/    loads the code on a GPU, and launches it

Before that, `fusion` and `long_rows/` shape the kernels for a GPU.
"""
