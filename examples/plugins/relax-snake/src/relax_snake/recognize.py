"""A pass that finds the activation where an exporter has spelled it out."""

from relax.dpl import RuleSet, is_constant, is_op, rule, wildcard
from relax.transform import function_pass
from relax_snake.activation import snake

x = wildcard()
frequency, divisor = (is_constant().has_shape([]) for _ in range(2))
wave = is_op("sin")(x * frequency)


@rule(x + (wave * wave | is_op("power")(wave, 2)) / divisor)
def spelled_out(match):
    alpha = match[frequency].data.item()
    return snake(match[x], alpha=alpha) if alpha == match[divisor].data.item() != 0 else None


@function_pass(opt_level=1, name="RecognizeSnake")
def recognize_snake(func, mod, ctx):
    """Replace the formula of the snake activation by its operator."""
    return RuleSet([spelled_out]).apply(func)
