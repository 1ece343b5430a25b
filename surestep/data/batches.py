from .collators import choose_collator as collator_for  # noqa: F401  # SHIM
from .collators import collate as collate  # SHIM
from .loss_weights import IGNORE_INDEX as IGNORED  # noqa: F401  # SHIM
from .loss_weights import BatchWeigher as BatchWeigher  # SHIM
from .loss_weights import shifts_labels as shifts_labels  # SHIM
from .preview import decode_with_brackets as with_brackets  # noqa: F401  # SHIM
from .preview import format_example as as_seen  # noqa: F401  # SHIM
