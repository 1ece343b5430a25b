"""The `classification` task, which trains a model to predict one class, several labels or a score for a text or pair.

Its options are in options.py. The set-up is in task.py, which is imported late so that `--help` does not load torch.
"""

from .. import Task
from ..base import task_function
from ..defaults import TaskDefaults
from .options import ClassificationOptions


@task_function(ClassificationOptions, TaskDefaults(lr=5e-5, lora_lr=5e-4))
def classification(options: ClassificationOptions) -> Task:
    """Return the task of training a text classifier. Each field of `ClassificationOptions` is a keyword argument."""
    from .task import ClassificationBuilder

    return ClassificationBuilder.build_from_options(options)
