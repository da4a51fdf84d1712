"""The rule for which shapes are compiled."""

import itertools

import pytest

from tfdist.feeds.shapes import Answer, ShapeRule


class Exact:
    def answer(self, question):
        return Answer(tuple(each.rung for each in question.stretches))


def shapes(*lengths, rows=32):
    return (*((rows, length) for length in lengths), (rows,))


@pytest.mark.parametrize(("axes", "most"), [(1, 6), (2, 9), (3, 3)])
def test_many_lengths_give_few_shapes(axes, most):
    rule = ShapeRule([shapes(*range(first, first + axes)) for first in (50, 70)])
    compiled = set()
    for lengths in itertools.product(range(40, 201, 8), repeat=axes):
        fit = rule.fit(shapes(*lengths), Exact())
        assert not fit.obstacle and all(map(tuple.__ge__, fit.shapes, shapes(*lengths)))
        compiled.add(fit.shapes)
    assert len(compiled) == most


def test_only_the_axes_that_vary_are_padded():
    rule = ShapeRule([shapes(50, 50, 21), shapes(60, 60, 21)])
    assert rule.fit(shapes(33, 33, 21), Exact()).shapes == shapes(48, 48, 21)


def test_the_length_of_the_first_batches_stays_compiled_as_it_is():
    rule = ShapeRule([shapes(50), shapes(50)])
    fits = [rule.fit(shapes(length), Exact()) for length in (50, 40, 50)]
    assert [(fit.shapes[0][1], fit.obstacle) for fit in fits] == [
        (50, None),
        (48, None),
        (50, None),
    ]


def test_a_remainder_of_varying_length_is_not_compiled():
    fit = ShapeRule([shapes(50), shapes(60)]).fit(shapes(40, rows=7), Exact())
    assert fit.shapes == shapes(40, rows=7) and "number of rows" in fit.obstacle


def test_a_resumed_rule_compiles_the_sizes_that_came_first():
    def compiled(rule, sizes):
        return [rows for rows in sizes if not rule.fit(shapes(5, rows=rows), Exact()).obstacle]

    rule, resumed = ShapeRule([shapes(5)]), ShapeRule([shapes(5)])
    assert compiled(rule, [32, 1, 2, 3, 4, 32]) == [32, 1, 2, 3, 32]
    resumed.restore(rule.state())
    assert compiled(resumed, [5, 4, 3]) == [3]
