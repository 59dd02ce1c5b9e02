"""Random tokens among the inputs of a run on very little text."""

import json

import numpy as np

import fastweight as api
from fastweight._plan.run_file import RunFile
from fastweight._storage.run_folder import RunFolder
from fastweight._train.stray_tokens import add_strays
from support.corpora import write_files


def test_they_follow_from_the_window_alone_and_leave_documents_as_they_are(tmp_path):
    text = write_files(tmp_path / "text", {"a.txt": json.__doc__[:2000]})
    plan, without = (
        RunFile.read(RunFolder(api.train(text, tmp_path / x, recall=x, stop_after=1).run)).plan
        for x in ("corpus", "off")
    )
    assert without.stray_share == 0
    before = np.tile([plan.shape.start_token, 70, 71, 72], (3, 1000))
    inputs = before.copy()
    add_strays(inputs, [(0, 1), (0, 2), (0, 1)], plan)
    assert (inputs[0] == inputs[2]).all()
    assert (inputs[0] != inputs[1]).any()
    assert 0.09 < (inputs != before).mean() < 0.13
    assert ((inputs == plan.shape.start_token) == (before == plan.shape.start_token)).all()
