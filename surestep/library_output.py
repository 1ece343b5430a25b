"""Keeps other libraries from printing what does not apply to the run, for as long as one of our calls to them lasts.

Each context manager here is about one known message or kind of progress bar, and puts back what it has changed. All
other warnings reach the user.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from .messages import rank


@contextmanager
def holding_back(logger_name: str, phrase: str) -> Iterator[list[logging.LogRecord]]:
    """Inside the block, collect a logger's messages that contain `phrase` in the yielded list, and do not show them."""
    held: list[logging.LogRecord] = []

    def lets_through(record: logging.LogRecord) -> bool:
        if phrase not in str(record.msg):
            return True
        held.append(record)
        return False

    logger = logging.getLogger(logger_name)
    logger.addFilter(lets_through)
    try:
        yield held
    finally:
        logger.removeFilter(lets_through)


def show_held_back(records: Sequence[logging.LogRecord]) -> None:
    """Show the messages that `holding_back` has collected, as their library would have. Call it after that block."""
    for record in records:
        logging.getLogger(record.name).handle(record)


def hiding_kernel_advice() -> AbstractContextManager[object]:
    """Inside the block, bitsandbytes may be imported without its advice to trust remote code.

    peft imports bitsandbytes whenever that is installed. On a CPU with AVX-512 bf16, the import tries to fetch a kernel
    from the Hub, and warns if it cannot. The kernel is only for repacked 4-bit weights, which no built-in task has.
    """
    return holding_back("bitsandbytes.backends.cpu.ops", "Failed to load CPU gemm_4bit_forward")


@contextmanager
def hiding_transformers_bars() -> Iterator[None]:
    """Inside the block, transformers draws no progress bars, such as those for loading and writing weights."""
    transformers_logging = sys.modules.get("transformers.utils.logging")  # A run without it need not import it.
    if transformers_logging is None:
        yield
        return
    previous_hook = transformers_logging.set_tqdm_hook(_make_disabled_bar)
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous_hook)


def _make_disabled_bar(factory: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    return factory(*args, **{**kwargs, "disable": True})


@contextmanager
def limiting_progress_bars(style: str) -> Iterator[None]:
    """Inside the block, models are downloaded and loaded with bars only if the `progress` option, `style`, allows bars.

    Even then, bars are drawn only on rank 0 and in a terminal.
    """
    import transformers.utils.logging  # noqa: F401 (`hiding_transformers_bars` acts only once this is imported.)
    from huggingface_hub import utils as hub

    with ExitStack() as stack:
        if not (style in ("auto", "bar") and rank() == 0 and sys.stderr.isatty()):
            stack.enter_context(hiding_transformers_bars())
            # The variable has priority, and the Hub's client warns of any attempt to overrule it.
            if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ and not hub.are_progress_bars_disabled():
                hub.disable_progress_bars()
                stack.callback(hub.enable_progress_bars)
        yield
