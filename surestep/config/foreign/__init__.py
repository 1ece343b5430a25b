"""Translates the settings of other libraries: transformers, TRL, Axolotl, LLaMA-Factory and Lightning.

Their names are never accepted. The translation is only shown in the error, so that the user sees what will run.

- rule.py says what a rule is. training_rules.py and task_rules.py are the tables of rules, by the name of the setting.
- libraries.py tells which library a config is for, and has that library's defaults.
- translation.py applies the rules.
- hints.py writes the error for a single setting or a whole config. run/foreign_call.py uses it for `Trainer(...)`.
"""
