"""The `causal_lm` task, which trains a language model on running text, prompts with completions, or chats.

Its options are in options.py. The set-up is in task.py, which is imported late so that `--help` does not load torch.
"""

from .. import Task
from ..base import DATA_PARAMETERS, task_function
from ..defaults import TaskDefaults
from .options import CausalLMOptions


@task_function(CausalLMOptions, TaskDefaults(lr=2e-5, lora_lr=2e-4, scratch_lr=3e-4), positional=DATA_PARAMETERS)
def causal_lm(options: CausalLMOptions) -> Task:
    """Return the task of training a causal language model. Each field of `CausalLMOptions` is a keyword argument."""
    from .task import CausalLMBuilder

    return CausalLMBuilder.build_from_options(options)
