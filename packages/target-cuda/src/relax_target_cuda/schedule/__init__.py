"""From formulas to the programs of GPU threads. Each module opens with the loop nest that it writes.

    choice          picks one of the following for each kernel
    maps            elementwise work, gathers, pooling, depthwise convolution, transposes
    rows            reductions, softmax and the norms
    scaled_blocks   rounding activations to 8 bits
    product/        matrix products and convolutions
    attention/      attention
    loops           operators that are written as loops, such as scans and scatters
    bound           loops that are bound to blocks and threads, by a user or by the tuner's `spaces`

They share four tools. `plan` collects the launches of a kernel, and `block` builds the program of one launch.
`vectors` evaluates a formula inside one thread, and `row_group` has several threads pass over a row.

A *block* is a set of threads that run on one multiprocessor and can use the same *shared memory*. A *warp* is
32 neighbouring threads of a block, and a *lane* is one of those. A *vector* is up to 16 bytes of neighbouring
elements, which one thread moves with one instruction.

No constant here has been tuned on a GPU. Those that limit registers were found from the report of `ptxas`,
NVIDIA's assembler. The others follow from the hardware's documented sizes, or say that they are estimates.
"""
