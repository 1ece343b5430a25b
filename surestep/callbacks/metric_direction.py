"""Says from a metric's name whether it is better when lower or higher, for `monitor_mode: auto`.

The name is split into words, so "ndcg@10", "map_50", "meanIoU" and "rouge1" are all understood. A name with no known
word, or with words of both kinds, has no direction, and the user has to give one.
"""

import re
from typing import Literal

_LOWER_IS_BETTER = {
    "loss", "perplexity", "ppl", "nll", "bpc", "bpb", "error", "err", "mae", "mse", "rmse", "mape", "smape", "wer",
    "cer", "eer", "ece", "brier", "fid", "kid", "lpips", "distance", "hausdorff",
}  # fmt: skip
_HIGHER_IS_BETTER = {
    "accuracy", "acc", "f1", "auc", "auroc", "auprc", "precision", "recall", "bleu", "sacrebleu", "rouge", "psnr",
    "reward", "mrr", "ndcg", "miou", "r2",
}  # fmt: skip
# These also name what a loss or an error is computed from, so "dice_loss" is a loss.
_HIGHER_UNLESS_A_LOSS = {
    "iou", "jaccard", "dice", "mdice", "ssim", "chrf", "rougel", "rougelsum", "meteor", "match", "pearson", "pearsonr",
    "spearman", "spearmanr", "matthews", "mcc", "kappa", "hits",
}  # fmt: skip
# "map" is also an ordinary word, as in "attention_map_entropy". It counts only beside numbers and these.
_AVERAGE_PRECISION = {"map", "ap"}
_AVERAGE_PRECISION_QUALIFIERS = {
    "val", "valid", "validation", "dev", "eval", "train", "mean", "macro", "micro", "at", "k", "box", "bbox", "mask",
    "segm", "small", "medium", "large", "coco", "voc", "cosine", "retrieval",
}  # fmt: skip
# With one of these, the metric is about another one, as in "accuracy_drop", and may run the other way.
_MAY_REVERSE = {"neg", "negative", "minus", "inv", "inverse", "drop", "gap", "diff", "delta", "std", "var", "variance"}


def infer_mode(metric: str) -> Literal["min", "max"] | None:
    """Return "min" or "max" by the words in a metric's name, or None if they do not settle it."""
    name = metric.rpartition("/")[2]
    name = re.sub(r"^(mean|macro|micro|val|top)(?=[A-Z])", r"\1_", name).lower()
    name = re.sub(r"\br\^2|r_?squared", "r2", name)
    parts = re.findall(r"[a-z0-9]+", name)
    stems = {re.sub(r"\d+$", "", part) for part in parts} - {""}  # These are without a cut-off, as in "map50".
    words = stems | set(parts)
    if words & _MAY_REVERSE:
        return None
    if words & _LOWER_IS_BETTER:
        return None if words & _HIGHER_IS_BETTER else "min"
    is_average_precision = stems & _AVERAGE_PRECISION and stems <= _AVERAGE_PRECISION | _AVERAGE_PRECISION_QUALIFIERS
    return "max" if is_average_precision or words & (_HIGHER_IS_BETTER | _HIGHER_UNLESS_A_LOSS) else None
