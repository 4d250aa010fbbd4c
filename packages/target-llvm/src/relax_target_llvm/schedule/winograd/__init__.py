"""3x3 convolution by Winograd's F(2x2) or F(4x4), which need 2.25 or 4 times fewer multiplications.

The result is cut into *patches* of 2x2 or 4x4 outputs, each of which reads 4x4 or 6x6 pixels. (The literature
says "tile", which here is the register tile.) Pixels and weights are transformed so that the convolution
becomes a product position by position, summed over the channels, and the sums are transformed back.

`choice` decides whether the method pays and is safe, `transforms` has its arithmetic, `patches` applies that
to one patch, and `kernel` has the loops around it.
"""
