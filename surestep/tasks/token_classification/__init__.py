"""The `token_classification` task, which trains a model to give each word a tag, as for named entities.

Its options are in options.py. task.py builds the task, and is imported lazily so that `--help` does not load torch.
"""

from .. import Task
from ..base import task_function
from ..defaults import TaskDefaults
from .options import TokenClassificationOptions


@task_function(TokenClassificationOptions, TaskDefaults(lr=5e-5, lora_lr=5e-4))
def token_classification(options: TokenClassificationOptions) -> Task:
    """Return the task of training a tagger. Each field of `TokenClassificationOptions` is a keyword argument."""
    from .task import TokenClassificationBuilder

    return TokenClassificationBuilder.build_from_options(options)
