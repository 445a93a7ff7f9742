"""Each adapter is a model of its own."""

import sys

import pytest
import torch

import archzoo
from archzoo.cli import main
from archzoo_server.settings import parse_adapters
from peft_adapters import train
from serving import NAME, TALK, serving
from tiny_models import close, logits_of, tokens


def test_every_route_runs_the_adapter_that_is_named(saved, reference, tmp_path):
    adapted, ids = train(tmp_path, reference), tokens(9)
    with archzoo.load(saved[0], "cpu", cache_tokens=512) as model:
        model.add_adapter("tuned", tmp_path)
        with serving(model, adapters={"tuned": str(tmp_path)}) as server:
            client = server.client
            assert [entry.id for entry in client.models.list()] == [NAME, "tuned"]
            assert client.models.retrieve("tuned").id == "tuned"
            for name, theirs in (NAME, reference), ("tuned", adapted):
                same = {"model": name, "temperature": 0}
                echo = client.completions.create(**same, prompt=ids, echo=True, logprobs=0)
                rows = logits_of(theirs, ids).log_softmax(-1)
                expected = rows[range(9), [*ids[1:], int(rows[-1].argmax())]]
                close(torch.tensor(echo.choices[0].logprobs.token_logprobs[1:10]), expected)
                [vector] = client.embeddings.create(model=name, input=ids).data
                last = theirs(torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][
                    0, -1
                ]
                close(torch.tensor(vector.embedding), last / last.norm())
                [said] = model.chat(TALK, 16, adapter=None if name == NAME else name)
                chat = client.chat.completions.create(**same, messages=TALK, max_tokens=16)
                response = client.responses.create(**same, input=TALK, max_output_tokens=16)
                assert chat.choices[0].message.content == response.output_text == said.content
                assert echo.model == chat.model == response.model == name


@pytest.mark.parametrize("given", [["a"], ["=x"], ["a=x", "a=y"], ["base=x"]])
def test_a_bad_lora_option_is_refused(given):
    with pytest.raises(archzoo.BadRequest, match="--lora"):
        parse_adapters(given, "base")
    assert parse_adapters(["a=dir=1"], "base") == {"a": "dir=1"}


@pytest.mark.parametrize(
    "options, message",
    [
        ("--lora a=./typo", "typo: no such folder"),
        ("--lora a=. --adapter .", "--lora cannot be mixed with --adapter"),
    ],
)
def test_lora_is_checked_before_the_model_is_looked_for(monkeypatch, capsys, options, message):
    monkeypatch.setattr(sys, "argv", f"archzoo serve ./absent --port 0 {options}".split())
    with pytest.raises(SystemExit, match="2"):
        main.main()
    assert message in capsys.readouterr().err
