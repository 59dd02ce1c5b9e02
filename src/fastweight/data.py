"""A resumable, elastic sampler for any PyTorch loop."""

from fastweight._moved import publish
from fastweight._order.sampler import ResumableSampler, consolidate, reshard

__all__ = ["ResumableSampler", "consolidate", "reshard"]
publish(__name__, map(globals().get, __all__))
