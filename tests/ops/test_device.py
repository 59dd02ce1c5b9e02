import pytest
import torch

from fastweight._errors import InputError
from fastweight._ops.device import choose_device


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch whose CUDA cannot start")
def test_a_gpu_that_is_counted_but_cannot_start(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert choose_device("auto").type == "cpu"
    assert "CUDA cannot start" in caplog.text
    with pytest.raises(InputError, match="CUDA cannot start on cuda:1"):
        choose_device("cuda", gpu=1)
    with pytest.raises(InputError, match="no device 'cuda:2'"):
        choose_device("auto", gpu=2)
