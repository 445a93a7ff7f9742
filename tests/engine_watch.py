"""Looking into a model's engine."""

from contextlib import contextmanager

PAGE = 16


def assert_all_free(scheduler):
    for pool in scheduler.pool, *([scheduler.states.pool] if scheduler.states else []):
        assert pool.available == pool.count


def assert_idle(model):
    scheduler = model._engine.scheduler
    assert_all_free(scheduler)
    assert not scheduler.running and not scheduler.waiting and not model._engine._live


@contextmanager
def steps_of(model, also=lambda: None):
    """The number of rows in each step."""
    rows = []

    def note(_, inputs):
        rows.append(inputs[0].shape[0])
        also()

    with model._engine.module.embed.register_forward_pre_hook(note):
        yield rows
