"""One run's use of a model, from loading it or finding it warm to giving it back."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from rowmill.engines.transformers import libraries
from rowmill.engines.transformers.modes import runner_for
from rowmill.engines.transformers.options import Options
from rowmill.engines.transformers.runner import OnReply, Row, Runner
from rowmill.engines.warm import Lease
from rowmill.errors import BadJob, EngineDown, RowError, RowmillError, require
from rowmill.job.settings import EngineSettings
from rowmill.store.store import digest_of
from rowmill.types import Model, Reply

if TYPE_CHECKING:
    from rowmill.engines.transformers.checkpoint import Checkpoint

log = logging.getLogger(__name__)

T = TypeVar("T")

# The other options are read again by each run.
_LOAD_OPTIONS = {"dtype", "device", "device_map", "trust_remote_code", "attn_implementation"}
# While it loads a model, transformers swaps functions of its own and of torch for stubs. Loads that overlap put them
# back out of order, and every later load in the process then gives wrong weights.
_LOADING = threading.Lock()


class OutOfMemory(RowError):
    """A RowError, so that the batcher tries each half, and fails only a row that does not fit alone."""


class _Loaded(NamedTuple):
    """What stays warm."""

    checkpoint: "Checkpoint"

    def unload(self) -> None:
        self.checkpoint.unload()


class Session:
    """Any thread may call `interrupt` and `discard`. The other methods block, and belong to one thread."""

    runner: Runner
    was_warm = False

    def __init__(self, settings: EngineSettings, model: Model) -> None:
        self._options = Options.of(settings)
        self._settings = settings
        self._model = model
        self._interrupted = threading.Event()
        self._reusable = True
        self._cleanup = ExitStack()

    def open(self) -> None:
        """Raises BadJob or EngineDown."""
        require("The transformers engine", "transformers", "torch", "transformers")
        requests, keep_warm, held_for = self._settings.requests, self._settings.keep_warm, self._settings.held_for
        lease: Lease[_Loaded] = Lease(self._key(), _Loaded.unload, keep_warm=keep_warm, held_for=held_for)
        with ExitStack() as cleanup, self._explaining_load_errors():
            loaded = lease.take()
            self.was_warm = loaded is not None
            if loaded is None:
                log.info("Loading the model.")
            runner_class = libraries.import_runner(runner_for(requests)).for_model(self._model)
            cleanup.enter_context(libraries.configured(self._options.threads))
            if loaded is None:
                loaded = self._load(runner_class)
            cleanup.callback(self._give_back, lease, loaded)
            cleanup.enter_context(loaded.checkpoint.interruptible(self._interrupted))
            self.runner = runner_class(loaded.checkpoint, requests, self._options, self._settings.images)
            self._cleanup = cleanup.pop_all()

    def run_batch(self, rows: list[Row], on_reply: OnReply = lambda row, reply: None) -> Sequence[Reply | RowError]:
        """Raises OutOfMemory, RowError or EngineDown."""
        return self._compute(rows, lambda: self.runner.run(rows, on_reply))

    def run_worst_case(self, rows: list[Row]) -> None:
        """Takes as much memory as these rows can, and raises what `run_batch` would."""
        self._compute(rows, lambda: self.runner.run_worst_case(rows))

    def interrupt(self) -> None:
        """Ends the batch in hand at its next layer."""
        self._interrupted.set()

    def discard(self) -> None:
        """Makes `close` unload the model, even if it was to stay warm."""
        self._reusable = False

    def close(self) -> None:
        self._cleanup.close()

    def _compute(self, rows: list[Row], work: Callable[[], T]) -> T:
        import torch

        from rowmill.engines.transformers import devices

        device = self.runner.checkpoint.device
        try:
            with torch.inference_mode():
                return work()
        except (RowError, EngineDown):
            raise
        except Exception as error:
            if not devices.is_out_of_memory(error):
                log.debug("A batch of %d rows failed.", len(rows), exc_info=True)
                if not devices.is_device_fault(error):
                    raise RowError("model error", describe(error)) from None
                self.discard()
                raise EngineDown(f"{device} failed: {describe(error)} Run again: stored answers are kept.") from None
        # Only out here has the traceback let go of the batch's tensors.
        devices.empty_cache(device)
        longest = max(row.length for row in rows)
        raise OutOfMemory("out of memory", f"a row of {longest} tokens does not fit on {device}. Shorten it.")

    def _key(self) -> str:
        """All that decides what is loaded."""
        model, requests = self._model, self._settings.requests
        files = {name: value for name, value in model.identity.items() if name != "options"}
        options = self._options.model_dump(include=_LOAD_OPTIONS)
        return digest_of([model.engine, model.name, model.revision, files, requests.mode, requests.has_images, options])

    def _load(self, runner_class: type[Runner]) -> _Loaded:
        import torch

        # Building a layer draws random weights before the trained ones replace them.
        gpus = range(torch.cuda.device_count()) if self._options.device_map else []
        with _LOADING, torch.random.fork_rng(gpus, device_type="cuda"):
            return _Loaded(runner_class.load(self._model, self._options, self._settings.requests))

    def _give_back(self, lease: Lease[_Loaded], loaded: _Loaded) -> None:
        if self._reusable:
            lease.give_back(loaded)
        else:
            loaded.unload()

    @contextmanager
    def _explaining_load_errors(self) -> Iterator[None]:
        name, requests = self._model.name, self._settings.requests
        try:
            yield
        except RowmillError:
            raise
        except Exception as error:
            log.debug("Loading %s failed.", name, exc_info=True)
            if "trust_remote_code" in str(error) and not self._options.trust_remote_code:
                remedy = "If you trust its authors, set engine_options.trust_remote_code to true"
                raise BadJob(f"{name} brings code of its own. {remedy}.") from error
            if str(error).startswith("Unrecognized configuration class"):
                verb = "take" if requests.mode == "generate" else requests.mode
                what = f"{verb} images" if requests.has_images else requests.mode
                raise BadJob(f"{name} is not a kind of model that can {what}. Choose another.") from error
            raise EngineDown(f"transformers cannot load {name}: {describe(error)}") from error


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
