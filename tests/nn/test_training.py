import numpy as np

from examples.train_classifier import train


def test_the_example_learns():
    losses, accuracy = train(200)
    assert np.mean(losses[-10:]) < losses[0] / 5
    assert accuracy > 0.95
