"""Linear layers through oneDNN, whichever CPU this is."""

import pytest
import torch

from rowmill.engines.transformers.onednn import OneDnnLinear


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(64,), (0, 64), (5, 64), (3, 5, 64), (2, 4, 8, 64)])
def test_a_layer_gives_what_double_precision_gives_to_within_float32s_rounding(shape, bias):
    torch.manual_seed(0)
    layer, values = torch.nn.Linear(64, 48, bias), torch.randn(shape)
    with torch.inference_mode(), OneDnnLinear():
        found = layer(values)
    with torch.no_grad(), OneDnnLinear():
        expected = layer.double()(values.double())
    assert (found.dtype, found.layout) == (torch.float32, torch.strided)
    torch.testing.assert_close(found.double(), expected, atol=2e-6, rtol=0)
