"""The importer of StableHLO, which JAX, TensorFlow, Keras and PyTorch/XLA write.

`sources.from_stablehlo` takes a program through these stages:

1. `parsing` turns MLIR into the plain objects of `program`.
2. `idioms` and `complex_numbers` rewrite that program.
3. `importer` walks it. It works out the arithmetic on shapes with `sizes`, and gives each other operation to
   its function in `converters`, which emits our operators on the values of `tensors`.
4. `scores` tidies attention in the result, so that our passes recognise it.
"""
