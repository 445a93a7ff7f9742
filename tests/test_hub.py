"""Published checkpoints, by their hub ids, against transformers."""

import pytest
import torch

import archzoo
from tiny_models import assert_greedy, logits_of

pytestmark = pytest.mark.hub
SMOL, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-14m"
TEXT = "The otter floated on its back,  cracking 12 clams — très vite."


def theirs(name, dtype=torch.float32):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="eager")
    return model.requires_grad_(False)


@pytest.mark.parametrize("name", [SMOL, PYTHIA])
def test_tokens_and_logits_match(name):
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(name)(TEXT)["input_ids"]
    with archzoo.load(name, "cpu") as model:
        assert model.generate(TEXT, 0)[0].prompt_token_ids == ids
        [ours] = model.logits(TEXT)
    single, double = (
        logits_of(theirs(name, dtype), ids) for dtype in (torch.float32, torch.float64)
    )
    # Trained weights amplify rounding, so the yardstick is transformers' own fp32 error.
    assert (ours - double).abs().max() <= max(1e-4, 4 * (single - double).abs().max())


def test_an_instruct_model_answers_streams_and_stops():
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    with archzoo.load(SMOL, "cpu") as model:
        [answer] = model.chat(messages, 60)
        pieces = list(model.stream(messages, 60))
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert answer.prompt_token_ids == expected
    assert_greedy(answer, theirs(SMOL))
    assert (answer.finish_reason, answer.token_ids[-1]) == ("stop", tokenizer.eos_token_id)
    assert "Paris" in answer.text
    assert len(pieces) > 1 and "".join(pieces) == answer.text


def test_a_model_once_fetched_loads_offline(monkeypatch):
    expected = archzoo.load(PYTHIA, "cpu").generate(TEXT, 5)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert archzoo.load(PYTHIA, "cpu").generate(TEXT, 5) == expected
    with pytest.raises(archzoo.ArchzooError, match=r"not a local folder.*(?i:offline)"):
        archzoo.load(PYTHIA, "cpu", revision="never-fetched")
