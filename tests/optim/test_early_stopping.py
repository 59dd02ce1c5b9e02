import json
import math

import pytest

from fastweight._errors import InputError
from fastweight.optim import EarlyStopping


@pytest.mark.parametrize(
    ("losses", "protected", "stops_at"),
    [
        ([5, 5, 5], 0, 2),
        ([5, 6, 3, 6, 6], 0, 4),
        ([5, 4.5, 4], 0, 2),  # Exactly the minimum is not enough.
        ([5, 4.4, 3.8, 3.2, 2.6], 0, None),  # Small gains add up.
        ([math.nan, -math.inf], 0, 1),
        ([5, 5, 5, 5, 5, 5], 4, 5),
        ([9, 2, 5, 5], 2, 3),
    ],
)
def test_it_stops_when_patience_runs_out_even_if_resumed_each_time(losses, protected, stops_at):
    state, verdicts = EarlyStopping(2).state_dict(), []
    for index, loss in enumerate(losses):
        stopping = EarlyStopping(2, min_improvement=1)
        stopping.load_state_dict(state)
        verdicts.append(stopping.update(loss, may_stop=index >= protected))
        state = json.loads(json.dumps(stopping.state_dict(), allow_nan=False))
    assert verdicts == [index == stops_at for index in range(len(losses))]


@pytest.mark.parametrize("settings", [(0, 0), (1.5, 0), (1, -1)])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(InputError, match="must be"):
        EarlyStopping(*settings)
