"""The command line without a subcommand: it trains, unless a flag asks for something else."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import SurestepError
from .build import build_trainer
from .check_resume import check_resume
from .dry_run import dry_run
from .evaluate import eval_only, options_for_eval
from .find_lr import find_lr
from .flags import Request
from .predict import check_request, predict

_OTHER_WORK = ("check_resume", "dry_run", "eval_only", "predict")


def run(request: Request, words: Sequence[str]) -> int:
    command = request.command
    check_request(request)
    if command.find_lr and (others := [name for name in _OTHER_WORK if getattr(command, name)]):
        raise SurestepError(f"find_lr does not go with {others[0]}. Give one of them.")
    if command.check_resume:
        raise SystemExit(0 if check_resume(words, Path(request.config.work_dir)) else 1)
    if command.find_lr:
        return find_lr(request)
    if command.dry_run:
        request.config = request.config.changed({"mirror": None})
    elif command.eval_only or command.predict:
        request.config = options_for_eval(request.config, command.eval_only or True)
    trainer = build_trainer(request)
    if command.dry_run:
        dry_run(trainer)
    elif command.predict:
        predict(trainer, request)
    elif command.eval_only:
        eval_only(trainer, command.eval_only)
    else:
        trainer.train()
    return 0
