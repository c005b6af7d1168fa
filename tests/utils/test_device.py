import pytest
import torch

from yolo_cuda.utils.device import exact_float32


def test_exact_float32_holds_until_its_last_user_leaves():
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
    with pytest.raises(KeyError), exact_float32():
        with exact_float32():
            assert torch.backends.cudnn.conv.fp32_precision == "ieee"
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
        raise KeyError
    assert (torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.allow_tf32) == ("tf32", True)
