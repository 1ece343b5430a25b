"""`--predict`: writes a file's rows with a prediction for each, and trains nothing."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

from ..engine import Trainer
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..tasks.predict import CHUNK, Predictor
from ..tasks.readers.folders import KINDS, places_named, suffix_of
from ..tasks.readers.records import RUNNING, Record, as_written, with_numbers
from ..tasks.readers.source import Source
from ..tasks.text.token_cache import chunks
from .flags import Request
from .prediction_file import FORMATS, PredictionFile

log = WrappedLogger(__name__)


def check_request(request: Request) -> None:
    """Before any model is loaded."""
    command = request.command
    if command.predict_to and not command.predict:
        raise SurestepError("predict_to is given, but there is nothing to predict. Give --predict FILE.")
    if command.predict and (command.dry_run or command.check_resume):
        raise SurestepError("predict goes with neither dry_run nor check_resume. Give one of them.")
    if command.predict_to and Path(command.predict_to).suffix.lower() not in FORMATS:
        raise SurestepError(f'predict_to is "{command.predict_to}", but should end with {" or ".join(FORMATS)}.')
    if command.predict and command.predict_to:
        PredictionFile(Path(command.predict_to), _resolved(command.predict)).check()


def _resolved(name: str) -> str:
    """Return a name for the input that holds from any current folder. It includes the split or sheet."""
    start, *choice = [name] if places_named(name) else name.split(":")
    return ":".join([str(Path(start).resolve()), *choice]) if places_named(start) else name


def _target(request: Request, source: Source, work_dir: Path) -> Path:
    """A table stays a table."""
    is_table = bool(source.files) and KINDS.get(suffix_of(source.files[0])) in ("table", "workbook")
    stem = Path(source.name.partition(":")[0].replace("*", "all").removesuffix(".gz")).stem
    target = Path(request.command.predict_to or work_dir / "predictions" / f"{stem}.{'csv' if is_table else 'jsonl'}")
    # An earlier output inside an input folder would be read as input, and its rows would appear twice.
    if target.is_file() and any(target.samefile(file) for file in source.files):
        raise SurestepError(f"The predictions would replace {target}, which is read. Give another --predict_to.")
    return target


def _weights(trainer: Trainer, request: Request) -> str | Path | None:
    """None stands for the model as the task built it."""
    if isinstance(request.command.eval_only, str):
        return Path(request.command.eval_only)
    if not (trainer.config.given("work_dir") or trainer.config.mirror):
        return None

    def first() -> str | None:
        held = trainer.run.fetched()
        return next(filter(held.export, ("best", "final")), "last" if held.checkpoints else None)

    if (found := trainer.run.ranks.on_rank0(first)) is None:
        log.warning(f"{trainer.work_dir} holds no run, so the predictions are those of the model as it was loaded.")
    return found


def _by_ours(predictor: Any, trainer: Trainer, records: list[Record]) -> list[dict[str, Any]]:
    has_input = list(map(predictor.has_input, records))
    found = iter(predictor(trainer, list(compress(records, has_input))) if any(has_input) else ())
    return [next(found) if each else {"prediction": None} for each in has_input]


def _by_a_users_function(function: Any, trainer: Trainer, records: list[Record]) -> list[dict[str, Any]]:
    found = function(trainer, [with_numbers(as_written(values)) for _, values in records])
    found = found.tolist() if hasattr(found, "tolist") else found
    if not isinstance(found, Sequence) or isinstance(found, str) or len(found) != len(records):
        raise SurestepError(f"predict_fn got {len(records)} rows, and must return a list with an entry for each.")
    return [dict(each) if isinstance(each, Mapping) else {"prediction": each} for each in found]


def predict(trainer: Trainer, request: Request) -> None:
    if (function := request.predict_fn) is None:
        raise SurestepError(
            f"{request.command.task} does not say how to predict a file's rows. Give its Task a "
            "predict_fn(trainer, rows) that returns a prediction for each."
        )
    ours, ranks = function if isinstance(function, Predictor) else None, trainer.run.ranks
    known = set(ours.known) - {RUNNING} if ours else ()
    source = Source(str(request.command.predict), "predict", known, encoding=request.task_options.get("encoding"))
    if source.first is None:
        raise SurestepError(f"{source.name} holds no rows to predict. Check the file.")
    output = PredictionFile(_target(request, source, trainer.work_dir), _resolved(str(request.command.predict)))
    ranks.on_rank0(output.start)
    try:
        if ours:
            ours.prepare(trainer, source)
        weights = _weights(trainer, request)
        path = weights and Trainer.load(trainer, weights)  # A subclass may have a load() of its own.
        log.info(f"Predicting with {path or 'the model as it was loaded'}.")
        with trainer.evaluating():
            for records in chunks(source, CHUNK):
                found = (_by_ours if ours else _by_a_users_function)(function, trainer, records)
                ranks.on_rank0(partial(output.add, records, found))
        ranks.on_rank0(output.finish)
    finally:
        output.discard()
    for warning in (*source.findings.warnings(), *(ours.findings.warnings() if ours else ())):
        log.warning(f"{source.name}: {warning}")
    log.info(f"Wrote {output.count:,} predictions to {output.path}.")
