"""The `seq2seq` task, which trains an encoder-decoder model such as T5 or BART to turn one text into another.

Its options are in options.py. task.py builds the task, and is imported lazily so that `--help` does not load torch.
"""

from .. import Task
from ..base import task_function
from ..defaults import TaskDefaults
from .options import Seq2SeqOptions


@task_function(Seq2SeqOptions, TaskDefaults(lr=5e-5, lora_lr=5e-4))
def seq2seq(options: Seq2SeqOptions) -> Task:
    """Return the task of training an encoder-decoder model. Each field of `Seq2SeqOptions` is a keyword argument."""
    from .task import Seq2SeqBuilder

    return Seq2SeqBuilder.build_from_options(options)
