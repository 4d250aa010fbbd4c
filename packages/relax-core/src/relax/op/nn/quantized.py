"""Matrix products on quantised operands, each as one operator so that a target can schedule it whole."""

from relax import dtypes, sym, te, tir
from relax.errors import DTypeError, IRError
from relax.op.definition import float_dtype, operator, require_equal, require_rank
from relax.op.linear_algebra import matmul
from relax.sym import Dim
from relax.te import Tensor


def _centred(x: Tensor, zero: Tensor | None) -> Tensor:
    if not dtypes.is_integer(x.dtype) or (zero is not None and zero.dtype != x.dtype):
        raise DTypeError("each operand and its zero point must be integers of one type")
    if zero is not None:
        te.require_broadcast(zero.shape, x.shape)

    def element(*i: Dim) -> tir.Expr:
        value = x[i].astype("int32")
        return value if zero is None else value - te.broadcast_read(zero, i, x.shape).astype("int32")

    return te.compute(x.shape, element, "centred", inline=True)


@operator("nn.quantized_matmul")
def quantized_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)` in int32. Each zero point broadcasts against its operand."""
    return matmul(_centred(a, a_zero), _centred(b, b_zero))


@operator("nn.matmul_nbits")
def matmul_nbits(
    data: Tensor,
    weight: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    bits: int = 4,
    block_size: int = 32,
) -> Tensor:
    """`data @ w.T`, where each row of `w` is quantised in blocks as `(field - zero_point) * scale`.

    `weight` is uint8 of shape (outputs, blocks, block_size * bits / 8), and its fields fill each byte from
    the low end. `scales` is (outputs, blocks). `zero_points` is the same, or else uint8 with each row
    packed like the weights; by default they are `2 ** (bits - 1)`.
    """
    if bits not in (2, 4, 8) or block_size < 1 or block_size * bits % 8:
        raise IRError(f"blocks of {block_size} fields of {bits} bits do not fill whole bytes")
    if weight.dtype != "uint8":
        raise DTypeError(f"the weight must be uint8, not {weight.dtype}")
    wide, per_byte = dtypes.arithmetic(float_dtype(data, scales)), 8 // bits
    depth = data.shape[-1] if data.ndim else 0
    blocks = sym.ceildiv(depth, block_size)
    require_rank(weight, 3, "the weight")
    outputs = weight.shape[0]
    packed_zeros = zero_points is not None and zero_points.dtype == "uint8"
    for tensor, shape, what in (
        (weight, (outputs, blocks, block_size // per_byte), "the weight"),
        (scales, (outputs, blocks), "the scales"),
        (
            zero_points,
            (outputs, sym.ceildiv(blocks, per_byte) if packed_zeros else blocks),
            "the zero points",
        ),
    ):
        if tensor is not None:
            require_rank(tensor, len(shape), what)
            for size, needed in zip(tensor.shape, shape):
                require_equal(size, needed, f"the sizes given and needed for {what}")

    def field(byte: tir.Expr, position: Dim) -> tir.Expr:
        shift = tir.cast(position % per_byte * bits, "int32")
        return tir.cast((byte.astype("int32") >> shift) & ((1 << bits) - 1), wide)

    def element(k: Dim, n: Dim) -> tir.Expr:
        block, inner = k // block_size, k % block_size
        zero = tir.const(1 << (bits - 1), wide)
        if zero_points is not None:
            zero = field(zero_points[n, block // per_byte], block) if packed_zeros else zero_points[n, block]
        value = field(weight[n, block, inner // per_byte], inner) - zero.astype(wide)
        return tir.cast(value * scales[n, block].astype(wide), wide)

    return matmul(data, te.compute((depth, outputs), element, "dequantized", inline=True), data.dtype)
