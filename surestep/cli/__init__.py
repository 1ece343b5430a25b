"""The command line: read the options, and run the one command that they ask for."""

import sys
from collections.abc import Sequence
from pathlib import Path

from ..startup import importing
from .errors import reporting_errors
from .flags import parse


def main(argv: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    with reporting_errors():
        with importing():
            request = parse(words)
            # Only now, so that --help and a mistyped flag do not wait for torch.
            from .build import build_trainer
            from .check_resume import check_resume
            from .dry_run import dry_run
            from .eval_only import eval_only, options_for_eval
            from .predict import check_request, predict

        command = request.command
        check_request(request)
        if command.check_resume:
            raise SystemExit(0 if check_resume(words, Path(request.config.work_dir)) else 1)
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
        if argv is None:  # The process is about to end.
            trainer.run.ranks.close()
