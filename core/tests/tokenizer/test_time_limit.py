"""The limit on a chat template's rendering time."""

import sys

import pytest

import archzoo
from archzoo.tokenizer import time_limit

ENDLESS = "{% for i in range(99999) %}{% for j in range(99999) %}{{ '' if messages[0].role }}"


def test_a_template_that_takes_too_long_is_refused(model, monkeypatch):
    talk, tracer = [{"role": "user", "content": "hi"}], sys.gettrace()
    options = {"chat_template": ENDLESS + "{% endfor %}" * 2}
    with monkeypatch.context() as patch:
        patch.setattr(time_limit, "RENDERING_SECONDS", 0.02)
        with pytest.raises(archzoo.BadRequest, match=r"more than 0\.02 seconds"):
            model.chat(talk, 1, template_options=options)
    assert sys.gettrace() is tracer and len(model.chat(talk, 1)[0].token_ids) == 1
