"""Keeps a folder's recall up to date on one thread, and its model on another."""

import importlib
import shutil
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from fastweight._allocator import release_freed_memory
from fastweight._errors import FastweightError, InputError, UnavailableError
from fastweight._progress import Progress, log
from fastweight._startup import quick_imports
from fastweight._text.read_options import ReadOptions
from fastweight._workspace.advisor import Advisor
from fastweight._workspace.model_cache import FAR, Entry, Record, cache_folder
from fastweight._workspace.text_file import size_of
from fastweight._workspace.trainer import SMALL_CHARACTERS, Trainer
from fastweight._workspace.tree import Tree, checked_root
from fastweight._workspace.watching import changes

if TYPE_CHECKING:
    from fastweight._workspace.tree_recall import TreeRecall

FEWEST_CHARACTERS = 2000
_CHARACTERS_AT_THE_TOP = 3000
_UNRELATED = 0.9
"""Past this drift, a quick model is better than the old one."""
_TYPING_PAUSE, _SETTLING, _BETWEEN_LOOKS, _FIRST_RETRY, _LONGEST_RETRY = 0.7, 3.0, 0.5, 2.0, 600.0
# A suggestion lets go of the interpreter hundreds of times, and must not wait 5 ms for each.
_SWITCH_SECONDS = 2e-4


class Workspace:
    def __init__(
        self,
        folder: str | Path,
        options: ReadOptions,
        progress: Progress,
        warn: Callable[[str], None],
        model: "TreeRecall | None" = None,
        base: str | None = None,
    ) -> None:
        """Without a `model`, it trains its own. `progress` and `warn` are used from any thread."""
        self.root = checked_root(folder)
        self._name = Path(self.root).name
        self.recall: TreeRecall | None = None
        """None until there is a model."""
        self._given, self._progress, self._warn, self._warned = model, progress, warn, set[str]()
        self._tree = Tree(self.root, options, cache_folder(), self._warn_once)
        self._entry = Entry.of(self.root, options)
        self._base, self._base_entry = base, Entry.of(self.root, options, base)
        self.advisor = Advisor()
        self._loaded: Path | None = None
        self._record: Record | None = None
        self._trainers: dict[Entry, Trainer] = {}
        self._edits: dict[str, tuple[float, str | None]] = {}
        self._has_changed, self._stop = threading.Event(), threading.Event()
        self._replacing_recall, self._starting_trainer = threading.Lock(), threading.Lock()

    def start(self) -> None:
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._in_background(self._follow_the_tree)

    def close(self) -> None:
        """The trainers are gone when it returns, and the threads end after what they are doing."""
        with self._starting_trainer:
            self._stop.set()
        self._has_changed.set()
        self.advisor.close()
        for trainer in self._trainers.values():
            trainer.kill()

    def note_opening(self, text: str) -> None:
        """An editor does not say where its cursor is, which is most often near one of the ends."""
        self.advisor.expect(text[:_CHARACTERS_AT_THE_TOP], text)

    def edit(self, path: str, text: str | None) -> None:
        """Gives a buffer's whole text, or None once it is saved or closed."""
        self._edits[path] = time.monotonic(), text

    def _in_background(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                with self._replacing_recall:
                    self.close()
                    self.recall = None  # It would go stale.
                cause = str(error) if isinstance(error, FastweightError) else f"{error!r}."
                self._warn(f"{cause} There are no suggestions for {self.root} until a restart.")
                if not isinstance(error, FastweightError):
                    raise

        threading.Thread(target=run, name=work.__name__, daemon=True).start()

    def _warn_once(self, message: str) -> None:
        if message not in self._warned and not self._stop.is_set():
            self._warned.add(message)
            self._warn(message)

    def _follow_the_tree(self) -> None:
        tree = self._tree
        with self._progress.task(f"Reading {self._name}", None):
            tree.look_again([self.root])
        tree.summarise()
        self._in_background(self._keep_a_model)
        if self._base:
            self._in_background(self._get_a_base)
        unread = set[str]()
        for paths in changes(tree, self._stop, self._warn_once):
            files = tree.files
            # First, or a buffer that is only older than its file would pass for an edited one.
            for path, (when, _) in self._edits.copy().items():
                if paths or time.monotonic() > when + _TYPING_PAUSE:
                    tree.edit(path, self._edits.pop(path)[1])
            if paths:
                try:
                    tree.look_again(unread := unread | paths)
                    unread = set()
                    self._has_changed.set()
                except InputError as error:  # Such as git's settings while they are being edited.
                    self._warn_once(f"{error} Until then, changes to the files are not seen.")
            if tree.files is not files:
                self._recall_with(None)

    def _recall_with(self, model: "TreeRecall | None") -> None:
        """Bring recall up to date, with this model or else the present one."""
        model = model and model.following(self._tree.files)  # The present one answers meanwhile.
        with self._replacing_recall:
            if (model := model or self.recall) and not self._stop.is_set():
                self.recall = model.following(self._tree.files)
            if base := self.advisor.larger:
                self.advisor.use(base.following(self._tree.files))
        del model, base
        release_freed_memory()

    def _keep_a_model(self) -> None:
        if self._given:
            return self._recall_with(self._given)
        return self._persist(self._take_a_step, until=self._stop.is_set)

    def _get_a_base(self) -> None:
        """Its gate knows no text, only how far to trust recall, so it is trained only once."""
        while self.recall is None and not self._stop.wait(_BETWEEN_LOOKS):
            pass  # The first suggestion must not wait for it.
        self._persist(self._load_or_train_a_gate, until=lambda: self.advisor.larger is not None)
        self.advisor.read_ahead()

    def _persist(self, step: Callable[[], None], until: Callable[[], bool]) -> None:
        pause = _FIRST_RETRY
        while not (self._stop.is_set() or until()):
            try:
                step()
                pause = _FIRST_RETRY
            except (FastweightError, OSError) as error:
                cause = str(error).removesuffix(", then run the same command again.").rstrip(".")
                self._warn_once(f"{cause}. Training for {self.root} will be tried again.")
                self._stop.wait(pause)
                pause = min(2 * pause, _LONGEST_RETRY)

    def _load_or_train_a_gate(self) -> None:
        entry = self._base_entry
        if latest := entry.latest_model():
            if opened := self._opened(latest):
                model = opened[1].following(self._tree.files)
                with self._replacing_recall:
                    self.advisor.use(model.following(self._tree.files))
                if not model.memory._stored.network.keeps_up_with_typing:
                    self._warn_once(f"{self._base} cannot run quantised, so it will answer slowly.")
                entry.mark_as_used()
                release_freed_memory()
                log.info("Suggesting with %s too, for %s.", self._base, self.root)
            return
        with entry.claim() as is_ours:
            if is_ours and entry.latest_model() is None:
                entry.set_up_training(self._tree.saved, is_quick=False)
                self._train(entry, f"Fitting {self._base} to {self._name}", base=self._base)
        self._stop.wait(0 if is_ours else _BETWEEN_LOOKS)

    def _take_a_step(self) -> None:
        """Load a new model, or else train one, or else wait for a reason to."""
        self._has_changed.clear()
        if (latest := self._entry.latest_model()) not in (None, self._loaded):
            return self._load(latest)
        files, record = self._tree.saved, self._record
        size, drift = size_of(files), record.drift(files) if record else 1.0
        if size < FEWEST_CHARACTERS or (record and not record.is_quick and drift < FAR):
            if record is None:
                log.info(f"Suggestions begin once {self.root} has {FEWEST_CHARACTERS:,} bytes.")
            if not self._stop.is_set():
                self._has_changed.wait()
            self._stop.wait(_SETTLING)
            return None
        with self._entry.claim() as is_ours:
            if is_ours and self._entry.latest_model() == latest:
                self._entry.set_up_training(files, drift > _UNRELATED and size > SMALL_CHARACTERS)
                title = f"Training a {'first' if drift > _UNRELATED else 'better'} model of"
                self._train(self._entry, f"{title} {self._name}", is_awaited=drift > _UNRELATED)
        return None if is_ours else self._wait_for_another(latest)

    def _wait_for_another(self, latest: Path | None) -> None:
        with self._progress.task(f"Another editor is training a model of {self._name}", None):
            _import_torch()
            while self._entry.latest_model() == latest and not self._stop.wait(_BETWEEN_LOOKS):
                with self._entry.claim() as is_free:
                    if is_free:
                        return

    def _opened(self, folder: Path) -> "tuple[Record, TreeRecall] | None":
        _import_torch()
        from fastweight._workspace.tree_recall import TreeRecall

        try:
            return Record.read(folder), TreeRecall.load(folder)
        except UnavailableError:
            raise
        except InputError:
            if folder.exists():  # Or another editor has just replaced it.
                self._warn_once(f"The model in {folder} cannot be used, and is trained again.")
                shutil.rmtree(folder)
            return None

    def _load(self, folder: Path) -> None:
        if (opened := self._opened(folder)) is None:
            return
        record, model = opened
        self._recall_with(model)
        self._loaded, self._record = folder, record
        self._entry.mark_as_used()
        log.info(
            "Suggesting with a %s model of %s.", "quick" if record.is_quick else "full", self.root
        )

    def _train(
        self, entry: Entry, title: str, is_awaited: bool = False, base: str | None = None
    ) -> None:
        with self._starting_trainer:
            if self._stop.is_set():
                return
            trainer = self._trainers[entry] = Trainer(entry, is_awaited, base)
        with self._progress.task(title, 1.0) as update:
            _import_torch()
            trainer.wait(update)


_importing = threading.Lock()


def _import_torch() -> None:
    """It takes seconds, so it waits until it holds nothing else up."""
    with _importing, quick_imports():
        importlib.import_module("fastweight._workspace.tree_recall")
