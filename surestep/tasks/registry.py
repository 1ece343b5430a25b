"""The list of built-in tasks."""

# Each name that `--task` accepts, with the "module:function" that it stands for.
BUILT_IN_TASKS = {
    name: f"surestep.tasks.{name}:{name}"
    for name in ("causal_lm", "classification", "token_classification", "seq2seq", "preference")
}
