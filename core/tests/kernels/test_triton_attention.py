import pytest

from attention_cases import BATCHES, LAYERS, check_attention


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("sequences", BATCHES)
def test_attention_with_nan_in_all_padding_and_unused_cache(rig, sequences, layer):
    if rig.device.type == "cpu":  # as many splits as a real card would make of one sequence
        rig.backend.card.processors = 8
    check_attention(rig, rig.backend, BATCHES[sequences], LAYERS[layer])
