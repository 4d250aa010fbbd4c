"""Matrix products, and convolutions as products whose first operand is a formula.

    contraction   picks the launches, and writes the loop over the depth. Begin here.
    matrices      sees any contraction as a batch of matrix products
    feeds         decides what a block loads for each step of that loop
    staging       brings those tiles into shared memory
    sums          multiplies them, with FMA or with `mma.sync`
    epilogue      stores the results
    few_rows      products of up to four rows, which need no tiles
    hopper        large 16-bit products with TMA and `wgmma`
    integer       8-bit operands that have one scale for the whole depth
    quantized     weights that have a scale for each block of the depth
    planes        the layout of such weights

The *depth* is the axis that is summed over, often called K. An operand *lies along the depth* if its
neighbours on that axis are neighbours in memory.
"""
