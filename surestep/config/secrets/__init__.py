"""Replaces secrets with "***" in everything that surestep writes to a file or sends to a dashboard.

names.py judges a value by its name, and text.py searches a text, with the rules that gitleaks.py reads. A secret that
is known from the environment or from an option is also replaced wherever else it appears, such as in a traceback.
"""

from .names import HIDDEN
from .redaction import matches_redacted, redact, redact_diff, register_secrets

__all__ = ["HIDDEN", "matches_redacted", "redact", "redact_diff", "register_secrets"]
