import pytest

from attention_cases import BATCHES, LAYERS, check_attention


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("sequences", BATCHES)
def test_attention_with_nan_in_all_padding_and_unused_cache(rig, sequences, layer):
    check_attention(rig, rig.backend, BATCHES[sequences], LAYERS[layer])
