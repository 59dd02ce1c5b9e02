import sys

import pytest

from fastweight._text.wording import for_the_shell


@pytest.mark.parametrize(
    ("platform", "expected"),
    [
        ("linux", r"--out 'C:\my run\' 'a\b' '</s>' 3"),
        ("win32", r'--out "C:\my run\\" a\b "</s>" 3'),
    ],
)
def test_a_suggested_command_is_quoted_for_the_systems_shell(platform, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        assert for_the_shell("--out", "C:\\my run\\", r"a\b", "</s>", 3) == expected
