"""Runs `surestep` without a subcommand. That trains, unless a flag such as `--dry_run` asks for something else."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import SurestepError
from .build import build_trainer
from .check_resume import check_resume
from .dry_run import dry_run
from .evaluate import evaluate
from .find_lr import find_lr
from .flags import Request
from .predict import check_predict_options, predict


def run(request: Request, argv: Sequence[str]) -> int:
    """Carry out `request`, which is the command line `argv` after parsing, and return the exit code."""
    command = request.command
    check_predict_options(command)
    if command.find_lr:
        for name in ("check_resume", "dry_run", "eval_only", "predict"):
            if getattr(command, name):
                raise SurestepError(f"find_lr cannot be combined with {name}. Give one of them.")
        return find_lr(request)
    if command.check_resume:
        is_identical = check_resume(argv, Path(request.config.work_dir))
        raise SystemExit(0 if is_identical else 1)

    if command.dry_run:
        dry_run(request)
    elif command.predict:
        predict(request)
    elif command.eval_only:
        evaluate(request)
    else:
        build_trainer(request).train()
    return 0
