"""A test to run on a mixer of your own."""

from fastweight._api.conformance import check_mixer

__all__ = ["check_mixer"]
