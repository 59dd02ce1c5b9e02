"""What recall feeds into the network."""

from torch import Tensor

from fastweight._ops.forms import Forms
from fastweight._recall.blend import cpu, portable
from fastweight._recall.compiled import is_compiled
from fastweight._recall.lookup import Evidence
from fastweight._recall.spec import RecallSpec

_FORMS = Forms(portable.blend, cpu.blend)


def blend(embedding: Tensor, trust: Tensor, spec: RecallSpec, evidence: Evidence) -> Tensor:
    form = _FORMS.pick(embedding, embedding, trust, fits=is_compiled(spec))
    return form(embedding, trust, spec, evidence)
