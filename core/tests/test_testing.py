"""`archzoo.testing` shows a model's steps without changing them."""

from archzoo import testing
from archzoo.testing import Rows
from tiny_models import tokens


def test_observe_names_the_rows_of_each_step(load):
    model, steps = load(max_batch_tokens=6), []
    with testing.observe(model, steps.append), testing.eager(model):
        model.generate([tokens(4), tokens(3, 1)], 2, ignore_eos=True)
        model.logits([[3]])
    model.logits([[3]])
    assert steps == [
        [Rows(0, 0, 0, 4), Rows(0, 1, 0, 2)],
        [Rows(0, 0, 4, 5), Rows(0, 1, 2, 3)],
        [Rows(0, 1, 3, 4)],
        [Rows(1, 0, 0, 1)],
    ]
