"""Which logged metrics a replay must repeat."""

import pytest

from surestep.replay.compare_logs import compare_logs


@pytest.mark.parametrize(
    ("metric", "is_compared"),
    [
        ("eval/loss", True),
        ("eval/sentiment/accuracy", True),
        ("eval/f1_sentiment", True),
        ("eval/timeseries/loss", True),
        ("eval/second/accuracy", True),
        ("eval/time", False),
        ("eval/runtime", False),
        ("eval/news/decode_time_ms", False),
        ("eval/seconds", False),
        ("eval/samples_per_second", False),
    ],
)
def test_every_eval_metric_is_compared_unless_it_is_a_timing(metric, is_compared):
    comparisons = compare_logs({1: {metric: 0.5}}, {1: {metric: 0.75}})
    assert [comparison.metric for comparison in comparisons] == ([metric] if is_compared else [])
