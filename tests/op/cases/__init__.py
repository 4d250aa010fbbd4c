"""One table of cases for all operators, which the tests of every target and of gradients share."""

from tests.op.cases import arithmetic, images, layers, ordering, shapes

CASES = [case for family in (arithmetic, shapes, ordering, layers, images) for case in family.CASES]
