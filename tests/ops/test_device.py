import pytest
import torch

from fastweight._api import model
from fastweight._errors import InputError
from fastweight._ops.device import choose_device
from support.models import random_model


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch whose CUDA cannot start")
def test_a_gpu_that_is_counted_but_cannot_start(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert choose_device("auto").type == "cpu"
    assert "CUDA cannot start" in caplog.text
    with pytest.raises(InputError, match="CUDA cannot start on cuda:1"):
        choose_device("cuda", gpu=1)
    with pytest.raises(InputError, match="no device 'cuda:2'"):
        choose_device("auto", gpu=2)


def test_apples_gpu_is_taken_only_when_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    assert [choose_device(name).type for name in (None, "auto", "mps")] == ["cpu", "cpu", "mps"]


def test_beside_a_gpu_a_small_model_decodes_on_the_cpu(monkeypatch):
    monkeypatch.setattr(model, "choose_device", lambda: torch.device("cuda"))
    network = random_model()._network
    chosen = [model._automatic_device(network, only_scores).type for only_scores in (False, True)]
    assert chosen == ["cpu", "cuda"]
    monkeypatch.setattr(network, "count_parameters", lambda: 124_000_000)
    assert model._automatic_device(network, only_scores=False).type == "cuda"
