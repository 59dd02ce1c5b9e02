"""What recall feeds into the network."""

from torch import Tensor

from fastweight._ops.forms import Forms
from fastweight._ops.recall_blend import cpu, portable
from fastweight._ops.recall_blend.cpu import bind_blend
from fastweight._ops.recall_blend.portable import FEATURES
from fastweight._ops.recall_lookup import Evidence

__all__ = ["FEATURES", "bind_blend", "blend"]

_FORMS = Forms(portable.blend, cpu.blend)


def blend(embedding: Tensor, trust: Tensor, evidence: Evidence) -> Tensor:
    return _FORMS.pick(embedding, embedding, trust)(embedding, trust, evidence)
