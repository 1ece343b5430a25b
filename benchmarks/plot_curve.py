"""Draws a run's losses: python benchmarks/plot_curve.py runs/shakespeare docs/images/shakespeare.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

run, picture = map(Path, sys.argv[1:])
lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
launches = json.loads((run / "run.json").read_text())["launches"]
figure = Figure(figsize=(6.4, 3.2), layout="constrained")
axes = figure.subplots()
for key, style in (("train/loss", "-"), ("eval/loss", "o-")):
    axes.plot(*zip(*[(line["step"], line[key]) for line in lines if key in line], strict=True), style, label=key, ms=4)
for launch in launches[1:]:
    axes.axvline(launch["step"], color="grey", ls=":", label="resumed here")
axes.set(xlabel="step", ylabel="loss", ylim=(None, 2.8))
axes.grid(alpha=0.3)
axes.legend()
figure.savefig(picture, dpi=110)
