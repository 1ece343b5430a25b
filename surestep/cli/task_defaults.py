"""Applies a task's own defaults for the engine's options, such as a learning rate that suits it.

A task function states a default as that of its parameter of the option's name, as in `def build(lr=1e-3)`. A default
that depends on what the function has built goes into the `defaults` of the `Task` that it returns. Both become the
`task_defaults` of the `Config`, which give way to a flag, a YAML file, a DeepSpeed file and the launcher.

A default is for a new run. A run that exists keeps the value that it has, since the default may have changed since.
"""

from collections.abc import Collection, Mapping

from ..config import Config
from ..config.foreign.hints import explain_unknown_option
from ..config.options import HardwareOptions
from ..config.secrets import HIDDEN
from ..errors import SurestepError
from ..messages import WrappedLogger

log = WrappedLogger(__name__)

# These options have taken effect by the time that the task function returns.
_USED_BEFORE_TASK = {*HardwareOptions.model_fields, "seed", "init_from", "work_dir", "mirror", "resume", "overwrite"}


def select_returned_defaults(defaults: Mapping[str, object], seen: Collection[str]) -> dict[str, object]:
    """Return those of a `Task`'s `defaults` that apply.

    `seen` names the options that the function has got as parameters, or has set. The engine must use the same values.
    """
    for name in defaults:
        if name not in Config.model_fields:
            raise SurestepError(f"Task.defaults: {explain_unknown_option(name, defaults, Config.model_fields)}")
        if name in _USED_BEFORE_TASK:
            raise SurestepError(
                f"Task.defaults has {name}, which is needed before the task function is called. Give the function a "
                f"parameter {name}={defaults[name]!r} instead."
            )
    return {name: value for name, value in defaults.items() if name not in seen}


def keep_stored_values(defaults: Mapping[str, object], stored_config: Mapping[str, object]) -> dict[str, object]:
    """Return `defaults` with the values that an existing run has recorded. A secret's value was not recorded."""
    kept = [name for name in defaults if name in stored_config and HIDDEN not in str(stored_config[name])]
    return {**defaults, **{name: stored_config[name] for name in kept if name != "work_dir"}}


def report_kept_values(as_new_run: Config, config: Config) -> None:
    """Say which options of `config` differ from those that the same command would give a new run."""
    for name, value in config:
        default = getattr(as_new_run, name)
        if value != default:
            log.info(f"The run keeps {name} {value}, where a new run would get {default}. Give --{name} to change it.")
