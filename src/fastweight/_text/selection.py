"""The rules that leave a file out by its name, in a folder and in an archive alike."""

from collections.abc import Set

from fastweight._files import RUN_FILE
from fastweight._text.credentials import HOLDING_SECRETS, has_secret_name
from fastweight._text.generated import GENERATED, has_generated_name
from fastweight._text.gitignore import Globs, Rules, is_ignored
from fastweight._text.read_options import ReadOptions

BY_EXCLUDE, BY_INCLUDE, BY_GITIGNORE = "by --exclude", "by --include", "by .gitignore"
OF_TOOLS = "belonging to version control or other tools"

_TOOL_NAMES = frozenset({
    ".git", ".gitignore", ".hg", ".svn", ".bzr", ".jj", "_darcs",
    "__pycache__", "node_modules", "__MACOSX", ".DS_Store",
})  # fmt: skip
_FOLDER_MARKERS = (
    ({RUN_FILE}, "run folders"),
    ({"config.json", "model.safetensors"}, "model folders"),
    ({"pyvenv.cfg"}, "virtual environments"),
    ({"conda-meta"}, "virtual environments"),
)


def rule_against_folder(names: Set[str]) -> str | None:
    return next((rule for markers, rule in _FOLDER_MARKERS if markers <= names), None)


class Selection:
    def __init__(self, options: ReadOptions) -> None:
        self.include = Globs(options.include, "--include")
        self.exclude = Globs(options.exclude, "--exclude")
        self.as_text = Globs(options.as_text, "--as-text")
        self._keeps_secrets = options.keep_secrets

    def rule_against_secrets(self, *paths: str) -> str | None:
        """For a file that these paths lead to. It holds even if the user has named the file."""
        is_secret = not self._keeps_secrets and any(map(has_secret_name, set(paths)))
        return HOLDING_SECRETS if is_secret else None

    def rule_against(self, relative: str, siblings: Set[str], rules: list[Rules]) -> str | None:
        """Why an entry is left out, if it is. A folder ends in "/"."""
        name = relative.removesuffix("/").rpartition("/")[2]
        if name in _TOOL_NAMES:
            return OF_TOOLS
        if rules and is_ignored(relative, rules):
            return BY_GITIGNORE
        if self.exclude.match(relative):
            return BY_EXCLUDE
        if relative.endswith("/"):
            return None
        if self.include.are_given and not self.include.match(relative):
            return BY_INCLUDE
        is_generated = (
            has_generated_name(name)
            or ".ipynb_checkpoints/" in relative
            or (name.startswith("._") and name[2:] in siblings)  # macOS's file attributes.
            or (name == "state.json" and "dataset_info.json" in siblings)
        )
        return GENERATED if is_generated and not self.include.match_itself(relative) else None
