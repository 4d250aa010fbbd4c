"""The counts of operations and bytes, against the textbook's formulas."""

import numpy as np
import pytest

import relax
from relax import op


def work(build, *arrays, target="llvm"):
    """The operations and bytes of all kernels, with the first axis of the first input symbolic."""
    shapes = [("n", *arrays[0].shape[1:]), *(array.shape for array in arrays[1:])]
    params = [relax.var(f"x{i}", shape, a.dtype.name) for i, (shape, a) in enumerate(zip(shapes, arrays))]
    vm = relax.VirtualMachine(relax.build(relax.Function(params, build(*params)), target))
    (kernel,) = vm.profile(*arrays, runs=1, warmup=0).kernels
    return kernel.flops, kernel.bytes


def ones(*shape):
    return np.ones(shape, "f")


@pytest.mark.parametrize("target", ["numpy", "llvm"])
@pytest.mark.parametrize("m", [1, 7])
def test_a_matmul_with_a_bias(target, m):
    k, n = 13, 5
    counts = work(lambda x, w, b: x @ w + b, ones(m, k), ones(k, n), ones(n), target=target)
    assert counts == (2 * m * n * k + m * n, 4 * (m * k + k * n + n + m * n))


def test_a_grouped_convolution_reads_its_input_once():
    counts = work(
        lambda x, w: op.nn.conv2d(x, w, groups=2), ones(3, 4, 7, 7), ones(6, 2, 3, 3), target="numpy"
    )
    outputs = 3 * 6 * 5 * 5
    assert counts == (2 * outputs * 2 * 9, 4 * (3 * 4 * 49 + 6 * 2 * 9 + outputs))


def test_what_a_row_shares_counts_once():
    rows, length = 3, 11
    flops, _ = work(lambda x: x / op.sqrt(op.sum(x, 1, keepdims=True)), ones(rows, length))
    assert flops == rows * length + rows + rows * length


def test_attention_scores_count_once_for_each_head_when_heads_are_merged():
    def merged(x):
        return op.reshape(op.nn.attention(x, x, x), (x.shape[0], length, heads * size))

    batch, length, heads, size = 2, 5, 3, 16
    flops, _ = work(merged, ones(batch, length, heads, size))
    scores = batch * heads * length * length
    assert 4 * scores * size <= flops <= 4 * scores * size + 6 * scores


def test_a_lookup_reads_only_its_rows():
    counts = work(lambda ids, table: op.take(table, ids, axis=0), np.int64([3, 9]), ones(1000, 8))
    assert counts == (0, 2 * 8 + 2 * 2 * 8 * 4)


def test_a_loop_program_has_bytes_but_no_operations():
    assert work(lambda x: op.cumsum(x, 0), ones(9), target="numpy") == (None, 2 * 9 * 4)
