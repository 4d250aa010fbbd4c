"""Train a small classifier to tell three interleaved spirals apart, compiled once for all batch sizes."""

import argparse

import numpy as np

import relax
from relax.frontend import nn

CLASSES = 3


def spirals(rng, count):
    labels, radius = rng.integers(CLASSES, size=count), rng.uniform(0.2, 2, count)
    angle = labels * (2 * np.pi / CLASSES) + 2 * radius + rng.normal(0, 0.15, count)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).astype("float32"), labels


def loss_and_predictions(model):
    """A module whose `main` takes points, their labels and the model's weights."""
    n, bb = relax.tir.Var("n", "int64"), relax.BlockBuilder()
    points, labels = nn.Placeholder((n, 2), name="points"), nn.Placeholder((n,), "int64", "labels")
    with bb.function("main", [points, labels, *model.parameters()]):
        scores = model(points)
        bb.emit_func_output([relax.op.nn.nll_loss(scores, labels), relax.op.argmax(scores, axis=1)])
    return bb.get()


def train(steps, target=None):
    """The loss at each step, and the accuracy on new points."""
    rng = np.random.default_rng(0)
    layers = [
        nn.Linear(2, 32),
        nn.ReLU(),
        nn.Linear(32, 32),
        nn.ReLU(),
        nn.Linear(32, CLASSES),
        nn.LogSoftmax(),
    ]
    model = nn.Sequential(*layers).initialize(rng)
    mod = relax.transform.Gradient("main", require_grads=model.parameters())(loss_and_predictions(model))
    vm = relax.VirtualMachine(relax.build(mod, target), relax.cpu())

    weights = list(model.weights().values())
    velocities, losses = [np.zeros_like(weight) for weight in weights], []
    for _ in range(steps):
        (loss, _), gradients = vm["main_adjoint"](*spirals(rng, rng.integers(32, 97)), *weights)
        for weight, velocity, gradient in zip(weights, velocities, gradients):
            velocity[...] = 0.9 * velocity + gradient.numpy()
            weight -= 0.05 * velocity
        losses.append(float(loss.numpy()))

    points, labels = spirals(rng, 1000)
    return losses, np.mean(vm["main"](points, labels, *weights)[1].numpy() == labels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--target", help="numpy or llvm; by default the best that is installed")
    options = parser.parse_args()
    losses, accuracy = train(options.steps, options.target)
    for step in range(0, len(losses), 50):
        print(f"step {step:4}  loss {losses[step]:.4f}")
    print(f"accuracy on 1000 new points: {accuracy:.1%}")
