import atexit
import gc
import os
import signal

import pytest
import torch
from hypothesis import settings

from support.runs import CACHE_VARIABLES, write_corpus

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# A shell starts background jobs with SIGINT ignored, and the tests send real ones.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Triton reads this when a kernel is defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

gc.set_threshold(50_000)  # At the usual 700, collecting takes a twentieth of the tests' time.
atexit.register(gc.unfreeze)  # Triton would report its frozen objects as leaks.


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Or each full collection, such as the one that ends `train`, would scan all of torch."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ.update(dict.fromkeys(CACHE_VARIABLES, str(tmp_path_factory.mktemp("cache"))))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))
