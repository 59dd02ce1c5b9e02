"""A resumable, elastic sampler for any PyTorch loop. See docs/sampler.md."""

from fastweight._order.sampler import ResumableSampler
from fastweight._order.sampler_state import consolidate, reshard

__all__ = ["ResumableSampler", "consolidate", "reshard"]
