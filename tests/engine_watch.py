"""Looking into a model's engine."""

from array import array
from contextlib import contextmanager

from archzoo.api.calls import jobs_of
from archzoo.engine.request import Request
from archzoo.engine.sequence import Client, SequenceState
from archzoo.testing import module_of

PAGE = 16


def assert_all_free(scheduler):
    for pool in scheduler.pool, *([scheduler.states.pool] if scheduler.states else []):
        assert pool.available == pool.count


def assert_idle(model):
    scheduler = model._engine.scheduler
    assert_all_free(scheduler)
    assert not scheduler.running and not scheduler.waiting and not model._engine._clients


def sequence_of(length, new=10**6):
    """A sequence that no engine holds."""
    request = Request(id=0, prompt=array("i", [0] * length), max_new_tokens=new)
    return SequenceState(request, Client())


@contextmanager
def under_way(model, prompts, **options):
    """A call that the test steps by hand: gives its sequences, and a function that runs a step."""
    engine, client, idle = model._engine, Client(), Client()
    jobs = jobs_of(model._builder, prompts, "prompts", **options)
    engine.add([job.request for job in jobs], client)
    try:
        yield list(client.sequences.values()), lambda: engine.step(idle)
    finally:
        engine.disconnect(client)


@contextmanager
def steps_of(model, also=lambda: None):
    """The number of rows in each step."""
    rows = []

    def note(_, inputs):
        rows.append(inputs[0].shape[0])
        also()

    with module_of(model).embed.register_forward_pre_hook(note):
        yield rows
