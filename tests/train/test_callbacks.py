import pytest

import fastweight
from support.runs import assert_same_run, metrics

SETTINGS = {"d_model": 32, "layers": 1, "window": 16, "batch_size": 6, "vocab_size": 280}
SETTINGS |= {"steps": 12, "eval_every": 5, "checkpoint_every": 4, "dropout": 0.1}


@pytest.fixture(scope="module")
def undisturbed(corpus, tmp_path_factory):
    return fastweight.train(corpus, tmp_path_factory.mktemp("run"), **SETTINGS).run


def test_each_gets_every_line_and_cannot_change_the_run(corpus, undisturbed, tmp_path):
    seen = []
    fastweight.train(corpus, tmp_path, callbacks=iter([dict.clear, seen.append]), **SETTINGS)
    assert seen == metrics(tmp_path)
    assert_same_run(tmp_path, undisturbed)


def test_an_error_in_one_stops_the_run_and_the_unsaved_steps_come_again(
    corpus, undisturbed, tmp_path
):
    def fail(record):
        if record["step"] == 8:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        fastweight.train(corpus, tmp_path, callbacks=[fail], **SETTINGS)
    seen = []
    fastweight.train(out=tmp_path, callbacks=[seen.append])
    assert seen == metrics(undisturbed)[4:]
    assert_same_run(tmp_path, undisturbed)


@pytest.mark.parametrize("callbacks", [print, ["print"], "print"])
def test_anything_but_a_list_of_functions_is_refused(corpus, tmp_path, callbacks):
    with pytest.raises(fastweight.InputError, match="list of functions"):
        fastweight.train(corpus, tmp_path / "run", callbacks=callbacks)
