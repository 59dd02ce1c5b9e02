"""What recall feeds into the network."""

from torch import Tensor

from fastweight._ops.forms import Forms
from fastweight._recall.blend import cpu, portable
from fastweight._recall.blend.cpu import bind_blend
from fastweight._recall.blend.portable import FEATURES
from fastweight._recall.lookup import Evidence

__all__ = ["FEATURES", "bind_blend", "blend"]

_FORMS = Forms(portable.blend, cpu.blend)


def blend(embedding: Tensor, trust: Tensor, evidence: Evidence) -> Tensor:
    return _FORMS.pick(embedding, embedding, trust)(embedding, trust, evidence)
