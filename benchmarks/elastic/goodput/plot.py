"""Draws each system's progress through the trace, and where its waste went."""

import itertools
import statistics

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.elastic.goodput.score import WASTE

COLOURS = {"meshift": "#2563d9", "restart": "#d23b3b", "torchft": "#e9a020"}
PART_COLOURS = (
    *("#e06c1b", "#e9c46a", "#13835c", "#7a52cc", "#9c2f4f"),
    *("#1596ad", "#a8c5f0", "#8a94a6", "#d5d9e0"),
)
MARKS = {"death": "x", "notice": "v", "arrival": "^"}


def draw(trace, seed, scores, title, file):
    """`scores` has each system's by seed. `trace` is that of `seed`."""
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    progress, waste = figure.subplots(1, 2, width_ratios=[3, 2])
    figure.suptitle(title, fontsize=10)
    _draw_progress(progress, trace, {name: x[seed] for name, x in scores.items() if seed in x})
    progress.set_title(f"the trace of seed {seed}", fontsize=9)
    waste.set_title("the mean of all seeds", fontsize=9)
    _draw_waste(waste, scores)
    for axes in (progress, waste):
        axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "goodput"}):
        figure.savefig(file, metadata={"Date": None})


def _draw_progress(axes, trace, scores):
    *starts, end = itertools.accumulate((change.steps for change in trace), initial=0)
    axes.plot([0, end], [0, end], ":", color="grey", label="undisturbed")
    for name, score in scores.items():
        label = f"{name}: goodput {score.goodput:.1%}"
        so_far, gained = zip(*score.progress, strict=True)
        axes.step(so_far, gained, where="post", color=COLOURS[name], label=label)
    for kind, mark in MARKS.items():
        if at := [at for at, change in zip(starts, trace, strict=True) if change.kind == kind]:
            axes.plot(at, [-0.04 * end] * len(at), mark, color="black", markersize=5, label=kind)
    axes.set(xlabel="time, in the system's own undisturbed steps", ylabel="steps gained")
    axes.legend(frameon=False, fontsize=9, loc="upper left")


def _draw_waste(axes, scores):
    """A part below zero, from steps faster than undisturbed ones, goes under the axis."""
    tops = {True: dict.fromkeys(scores, 0.0), False: dict.fromkeys(scores, 0.0)}
    for (part, label), colour in zip(WASTE.items(), PART_COLOURS, strict=True):
        shares = {
            name: 100 * statistics.mean(one.waste[part] / one.possible for one in each.values())
            for name, each in scores.items()
        }
        bottoms = [tops[share >= 0][name] for name, share in shares.items()]
        axes.bar(list(shares), list(shares.values()), 0.6, bottoms, color=colour, label=label)
        for name, share in shares.items():
            tops[share >= 0][name] += share
    for name, each in scores.items():
        wasted = 1 - statistics.mean(one.goodput for one in each.values())
        axes.text(name, tops[True][name], f"{wasted:.1%}", ha="center", va="bottom")
    axes.set(ylabel="waste, % of undisturbed steps", ylim=(None, 1.08 * max(tops[True].values())))
    axes.legend(frameon=False, fontsize=9, reverse=True, loc="upper left", bbox_to_anchor=(1, 1))
