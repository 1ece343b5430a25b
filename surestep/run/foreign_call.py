"""Explains a call of `Trainer(...)` that was written for the Trainer of transformers, TRL or Lightning."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import wraps
from typing import Any, ParamSpec

from ..config import Config
from ..config.foreign.hints import explain_unknown_option, format_notes, format_option
from ..config.foreign.libraries import TRANSFORMERS_DEFAULTS
from ..config.foreign.rule import OFF, TRANSFORMERS
from ..config.foreign.translation import Known, translate
from ..errors import SurestepError
from ..snapshot import list_names_in_code

Arguments = ParamSpec("Arguments")

# TrainingArguments fills these in itself, so they differ from their defaults even if the user has not given them.
_FILLED_IN = ("accelerator_config", "fsdp_config", "do_eval", "disable_tqdm", "local_rank")
_CALLBACK_ADVICE = {
    "EarlyStoppingCallback": "Give patience and monitor instead, and min_delta for its threshold.",
    "EarlyStopping": "Give patience and monitor instead.",
    "ModelCheckpoint": "Give monitor, save_step and save_total_limit instead.",
    "LearningRateMonitor": "Leave it out, since the learning rate is always logged.",
}
_PORT_CALLBACK = (
    "Derive it from surestep.Callback instead. Its hooks, such as on_step_end(self, trainer), get the Trainer, and "
    "trainer.train_state has the step."
)

# The methods of those Trainers that subclasses override, each with what takes its place. Ours would never call them.
_METHOD_ADVICE = {
    "compute_loss": "Give Trainer a loss_fn(output, batch) instead.",
    "training_step": "Override train_step instead.",
    "prediction_step": "Give Trainer metrics instead, or call predict().",
    "evaluation_loop": "Give Trainer metrics instead.",
    "create_optimizer": "Give Trainer your optimizer as optimizers instead.",
    "create_scheduler": "Give Trainer optimizers=(optimizer, scheduler) instead.",
    "create_optimizer_and_scheduler": "Give Trainer optimizers=(optimizer, scheduler) instead.",
    "get_train_dataloader": "Give Trainer your DataLoader as train_dataset instead.",
    "get_eval_dataloader": "Give Trainer your DataLoader as val_dataset instead.",
    "_get_train_sampler": "Give Trainer your sampler as sampler instead.",
}


def explains_foreign_arguments(init: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Decorate the Trainer's `__init__`, so that all arguments meant for another Trainer are refused in one error.

    This has to happen before Python binds them: `Trainer(model, args, train_dataset=data)` would be a TypeError.
    """
    parameters = inspect.signature(init).parameters.values()
    names = [item.name for item in parameters if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)]
    known: Known = {**dict.fromkeys(names[1:]), **Config.model_fields}

    @wraps(init)
    def checked_init(*positional: Arguments.args, **keywords: Arguments.kwargs) -> None:
        problems = _find_uncalled_methods(type(positional[0])) + _find_problems(positional, keywords, known)
        if problems:
            raise SurestepError("\n".join(problems))
        init(*positional, **keywords)

    return checked_init


def _find_uncalled_methods(trainer_class: type) -> list[str]:
    """Return a message for each method of another Trainer that a subclass defines, unless its own code uses it."""
    members = [member for base in trainer_class.__mro__ for member in vars(base).values()]
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    return [
        f"{trainer_class.__name__}.{name} would never be called, since surestep's Trainer has no such method. {advice}"
        for name, advice in _METHOD_ADVICE.items()
        if hasattr(trainer_class, name)
        and not any(name in list_names_in_code(other.__code__) for other in functions if other.__name__ != name)
    ]


def _find_problems(positional: Sequence[object], keywords: Mapping[str, Any], known: Known) -> list[str]:
    problems = [
        explain_unknown_option(name, keywords, known)
        for name, value in keywords.items()
        if name not in known and not _derives_from(value, "transformers", "TrainingArguments")
    ]
    warmup_steps = keywords.get("warmup_steps")
    if isinstance(warmup_steps, float) and 0 < warmup_steps < 1:
        problems.append(f"warmup_steps is {warmup_steps}. For a share of the run, write warmup_ratio={warmup_steps}.")
    if keywords.get("max_steps") == -1:
        problems.append("max_steps is -1. Leave it out to train for num_epoch epochs.")
    callbacks = keywords.get("callbacks")
    for callback in callbacks if isinstance(callbacks, list | tuple) else ():
        is_lightnings = any(_derives_from(callback, name, "Callback") for name in ("lightning", "pytorch_lightning"))
        if is_lightnings or _derives_from(callback, "transformers", "TrainerCallback"):
            name = _class_of(callback).__name__
            library = "Lightning" if is_lightnings else "transformers"
            advice = _CALLBACK_ADVICE.get(name, _PORT_CALLBACK)
            problems.append(f"callbacks holds {name}, a callback for the Trainer of {library}. {advice}")
    for value in [*positional, *keywords.values()]:
        if _derives_from(value, "transformers", "TrainingArguments"):
            problems.append(_explain_training_arguments(value, known))
    return problems


def _class_of(value: object) -> type:
    return value if isinstance(value, type) else type(value)  # transformers also takes a callback's class.


def _derives_from(value: object, package: str, class_name: str) -> bool:
    """Return whether `value` is of a library's class, without importing that library."""
    bases = _class_of(value).__mro__
    return any(base.__name__ == class_name and base.__module__.partition(".")[0] == package for base in bases)


def _explain_training_arguments(arguments: Any, known: Known) -> str:
    """Return the error for a TrainingArguments, or one of TRL's configs, with the keywords that replace it."""
    values = {}
    for field in dataclasses.fields(arguments):
        value = getattr(arguments, field.name, None)
        value = value.value if isinstance(value, Enum) else value
        is_changed = value != field.default and field.name not in _FILLED_IN
        if field.name in TRANSFORMERS_DEFAULTS or (field.init and is_changed):
            values[field.name] = value
    translation = translate(values, TRANSFORMERS, {}, known)
    translation.notes.pop(OFF, None)
    keywords = [f"    {format_option(name, value, 'python')}," for name, value in translation.options.items()]
    heading = (
        f"Trainer takes its options as keywords, not as {type(arguments).__name__}(...). Call it as "
        "Trainer(model, train_dataset, val_dataset, ...), with these keywords for the same settings:"
    )
    return "\n".join([heading, "", *keywords, *format_notes(translation)])
