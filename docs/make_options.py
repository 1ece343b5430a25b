"""Prints docs/options.md, from the declarations of the options. `make docs` runs this script."""

from surestep.cli.flags import describe_task_defaults, format_default, format_help
from surestep.cli.task_function import BUILT_IN_TASKS, CommandOptions, build_options_model, find_task
from surestep.config.options import SECTIONS

INTRODUCTION = """# Options

<!-- Written by `make docs` from surestep/config/options.py and the tasks' signatures. -->

An option has the same name as a `Trainer` keyword, a YAML key and a flag. Flags override YAML, and YAML overrides the
defaults. A task's own default for an option, which is listed with the task, replaces the general one.
The `Command` and `Task` options exist only on the command line.

| Kind | As a flag |
|---|---|
| boolean | `--enable_ema`, `--enable_ema false` |
| list | `--log_to tensorboard wandb`, `--log_to tensorboard,wandb` |
| mapping | `--optimizer_args eps=1e-6`, `--optimizer_args "{betas: [0.9, 0.99]}"` |
| unset a value from the YAML | `--max_steps none` |

A repeated flag adds to a list or a mapping, so `--train_data a --train_data b` is `--train_data a b`, and `none`
discards what came before it. Of single values the last one counts, but two values for `config`, `predict`, a column or
a task's single data file are refused.

A flag for one of `max_steps` and `num_epoch` discards the YAML's value for the other. The same holds for
`warmup_steps` and `warmup_ratio`, and for `global_batch_size` and `gradient_accumulation_steps`. `save_step` or
`eval_step` without a strategy selects the strategy `step`."""

print(INTRODUCTION)
tasks = {build_options_model(task): describe_task_defaults(task) for task in map(find_task, BUILT_IN_TASKS)}
for section in (CommandOptions, *SECTIONS, *tasks):
    print(f"\n## {section.model_config['title']}\n\n| Option | Default | Meaning |\n|---|---|---|")
    for name, option in section.model_fields.items():
        default = format_default(option)
        default_cell = f"`{default}`" if default else ""
        help_cell = format_help(option).replace("*", r"\*").replace("<", r"\<")
        print(f"| `{name}` | {default_cell} | {help_cell} |")
    for name, default in tasks.get(section, {}).items():
        print(f"| `{name}` | `{default}` | The task's default for the option of this name above. |")
