"""Draw the training times that `race.py --json` wrote: python benchmarks/chart.py race.json docs/race.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def draw(rows: list[dict]) -> Figure:
    times = {(r["policy"], r["workload"], r["contender"]): r["ms"] for r in rows if r["task"] == "fit" and "ms" in r}
    policies, workloads, contenders = (list(dict.fromkeys(names)) for names in zip(*times, strict=True))
    figure = Figure(figsize=((1 + len(workloads)) * len(policies), 3.2), layout="constrained")
    for axes, policy in zip(figure.subplots(1, len(policies), squeeze=False)[0], policies, strict=True):
        for number, contender in enumerate(contenders):
            pairs = [(times[policy, w, "mirrored"], times.get((policy, w, contender))) for w in workloads]
            places = [i + 0.8 * (number + 0.5) / len(contenders) - 0.4 for i in range(len(workloads))]
            speeds = [ours / theirs if theirs else 0 for ours, theirs in pairs]
            axes.bar_label(axes.bar(places, speeds, 0.8 / len(contenders), label=contender), fmt="%.2f", fontsize=7)
        axes.set(title=policy, xticks=range(len(workloads)), xticklabels=workloads, ylabel="speed (mirrored = 1)")
        axes.margins(y=0.1)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(contenders), frameon=False)
    return figure


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text())).savefig(sys.argv[2], dpi=110)
