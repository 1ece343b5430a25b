"""Prints docs/options.md. `make docs` runs it."""

from surestep.cli.flags import BUILT_IN, Command, describe, find_task, task_options
from surestep.config.options import SECTIONS

print("""# Options

<!-- Written by `make docs` from surestep/config/options.py and the tasks' signatures. -->

An option has one name as a `Trainer` keyword, a YAML key and a flag. Flags beat YAML, and YAML beats the defaults.
`Command` and `Task` options belong to the command line alone.

| Kind | As a flag |
|---|---|
| switch | `--enable_ema`, `--enable_ema false` |
| list | `--log_to tensorboard wandb`, `--log_to tensorboard,wandb` |
| mapping | `--optimizer_args eps=1e-6`, `--optimizer_args "{betas: [0.9, 0.99]}"` |
| unset a value from the YAML | `--max_steps none` |

A flag for one of `max_steps` and `num_epoch` sets aside the YAML's value for the other. So it goes for
`warmup_steps` and `warmup_ratio`, and for `global_batch_size` and `gradient_accumulation_steps`. `save_step` or
`eval_step` without a strategy selects `step`.""")
for section in (Command, *SECTIONS, *(task_options(find_task(name)) for name in BUILT_IN)):
    print(
        f"\n## {section.model_config.get('title') or section.__doc__}\n\n| Option | Default | Meaning |\n|---|---|---|"
    )
    for name, field in section.model_fields.items():
        default, text = describe(field)
        text = text.replace("*", r"\*").replace("<", r"\<")
        print(f"| `{name}` | {f'`{default}`' if default else ''} | {text} |")
