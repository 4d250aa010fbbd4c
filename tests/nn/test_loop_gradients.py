"""Gradients through loops, against finite differences and PyTorch."""

import numpy as np
import pytest
import torch

import relax
from relax import op, training
from relax.errors import UnsupportedError
from relax.frontend.torch import from_exported_program
from tests.nn.differences import assert_gradients
from tests.nn.test_gradient_pass import program

RNG = np.random.default_rng(0)


def recurrence(bb, x, w):
    def turn(i, state):
        state = op.tanh(op.take(x, i, 0) + state @ w)
        return state, state * state

    last, squares = bb.loop(turn, [op.sum(w, 0)], count=x.shape[0])
    return op.sum(last) + op.sum(op.sin(squares))


def until_large(bb, x, w):
    def turn(i, state, steps):
        state = state * 1.5 + op.square(w) + op.mean(x) * steps.astype("float64") / 9
        return op.sum(state) < 200, state, steps + 1

    return op.sum(bb.loop(turn, [op.abs(w), relax.const(1)], cond=True)[0])


def nested_with_a_branch(bb, x, w):
    def outer(i, total):
        def inner(j, value):
            column = op.take(w, j, 1)
            return relax.If(op.sum(column) > 0, value * column, op.sin(value) + op.take(x, i, 0))

        return bb.loop(inner, [total], count=3)[0]

    return op.sum(bb.loop(outer, [op.max(w, 1)], count=x.shape[0])[0])


def repeated_lookups_and_a_tuple(bb, x, w):
    halves = bb.emit(op.split(w, [1], 1))

    def turn(i):
        columns = op.take(x, relax.const(np.int64([2, 0, 2])), 1)
        return op.sum(columns * op.take(w, i % 2, 0)) * op.cos(halves[1])

    return op.sum(bb.loop(turn, count=5)[0])


@pytest.mark.parametrize("target", ["numpy", pytest.param("llvm", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "body", [recurrence, until_large, nested_with_a_branch, repeated_lookups_and_a_tuple]
)
def test_against_finite_differences(body, target):
    assert_gradients(
        program(body, ["n", 3], [3, 3]), [RNG.normal(size=(4, 3)), RNG.normal(size=(3, 3))], target
    )


def test_a_loop_of_no_turns():
    assert_gradients(program(recurrence, ["n", 3], [3, 3]), [np.zeros((0, 3)), RNG.normal(size=(3, 3))])


def test_a_value_that_grows_is_refused_only_on_the_way_to_the_result():
    def grown(bb, x):
        return bb.loop(lambda i, rows: op.concat([rows, x]), [x], count=2)[0]

    with pytest.raises(UnsupportedError, match="it carries 'rows'"):
        relax.transform.Gradient()(program(lambda bb, x: op.sum(grown(bb, x)), [3]))
    relax.transform.Gradient()(program(lambda bb, x: [op.sum(x), grown(bb, x)], [3]))


class Tagger(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, self.head = kind(3, 5, batch_first=True, bidirectional=True), torch.nn.Linear(10, 2)

    def forward(self, x):
        return self.head(self.layer(x)[0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_model_trains_as_in_pytorch(kind):
    torch.manual_seed(0)
    model, x, y = Tagger(kind), torch.randn(4, 7, 3), torch.randn(4, 7, 2)
    mod = from_exported_program(torch.export.export(model, (x,)), keep_params_as_input=True)
    assert any(isinstance(expr, relax.Loop) for expr in relax.ir.post_order(mod["main"]))
    trainer = training.Trainer(training.SetupTrainer(training.MSELoss(), training.Adam(0.01))(mod))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(20):
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(model(x), y)).backward()
        optimizer.step()
        np.testing.assert_allclose(trainer.update(x.numpy(), y.numpy()).numpy(), loss.item(), rtol=1e-4)
