"""How compile time grows with the program: `python -m benchmarks.scaling`.

Ten times the bindings may take at most twelve times as long. The exit status is 1 if they take longer.
"""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

import relax
from relax import dpl, nn, op, transform

GROWTH, LIMIT = 10, 12.0
_BLOCK = 10


def program(bindings: int) -> relax.IRModule:
    """A chain of residual blocks, with work for the optimisations, for a rewrite and for a partition."""
    rng = np.random.default_rng(0)
    builder, x = relax.BlockBuilder(), relax.var("x", ("n", 16))
    with builder.function("main", [x]):
        with builder.dataflow():
            value = x
            for _ in range(bindings // _BLOCK):
                weight, bias = (relax.const(rng.normal(size=shape), "float32") for shape in ((16, 16), 16))
                hidden = nn.relu(value @ op.permute_dims(weight) + bias)
                turned = op.permute_dims(op.permute_dims(hidden * 0.5))
                value = builder.emit(nn.softmax(op.tanh(turned) - value))
            output = builder.emit_output(value)
        builder.emit_func_output(output)
    return builder.get()


class _AddNegative(dpl.DFPatternCallback):
    left, right = dpl.wildcard(), dpl.wildcard()
    pattern = left - right

    def callback(self, pre, post, node_map):
        return node_map[self.left][0] + -node_map[self.right][0]


def jobs(target: str | None) -> dict[str, Callable[[relax.IRModule], object]]:
    layer = dpl.is_op("nn.relu")(dpl.is_op("matmul")(None) + dpl.is_constant())
    return {
        "default pipeline": transform.default_pipeline(relax.Target(target)),
        "rewrite": _AddNegative().rewrite,
        "partition": layer.partition,
    }


def seconds(job: Callable[[relax.IRModule], object], bindings: int) -> float:
    mod = program(bindings)  # a new one, since verification remembers the functions that it has seen
    gc.collect()
    start = time.process_time()
    job(mod)
    return time.process_time() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bindings", type=int, default=1000, help="the size of the smaller program")
    parser.add_argument("--rounds", type=int, default=3, help="the best of this many rounds counts")
    parser.add_argument("--target", help="whose default pipeline to run")
    options = parser.parse_args()
    sizes = options.bindings, options.bindings * GROWTH
    print(f"| | {sizes[0]:,} bindings | {sizes[1]:,} bindings | ratio |\n|---|---|---|---|")
    worst = 0.0
    for name, job in jobs(options.target).items():
        job(program(_BLOCK))  # imports and caches
        # The small program is timed over as long a stretch as the large one, or it alone could dodge noise.
        rounds = [
            (statistics.mean(seconds(job, sizes[0]) for _ in range(GROWTH)), seconds(job, sizes[1]))
            for _ in range(options.rounds)
        ]
        small, large = map(min, zip(*rounds))
        worst = max(worst, large / small)
        print(f"| {name} | {small:.3f} s | {large:.3f} s | {large / small:.1f} |", flush=True)
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
