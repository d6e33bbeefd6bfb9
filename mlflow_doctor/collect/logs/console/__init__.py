"""Reads console output, whichever program printed it.

`lines` finds the names and numbers in one line, and `scanning` gathers those of all lines of the same shape.
`streams` joins the layouts that one print statement makes, `counters` puts their rows on steps, and `reader` turns
each training into a Log.

This is how a text is understood:

- Of the same step from several ranks, that of the first rank whose loss changes is taken, or that of one which turns
  NaN or ends far higher. Ranks that print with no label and in buffered blocks look like several trainings.
- `Epoch 3/10`, or a progress bar, gives the lines around it their epoch or step if they have none.
- A bar with values gives a point for each step, and one with a running mean a point for each epoch.
- A validation loss that is shown again until the next is one point, and so are the batches of one evaluation.
- Validation is told by a word such as `Test:` or `valid`, by the titles `Training` and `Validation` if both recur, or
  as the shorter passes between two of training.
- A counter that goes back part of the way is a resumed run.
- Lines with no step or epoch count only if five of them give a plain `loss`. With no epoch, rate or split beside it, an
  everyday word such as `cost` or `error` counts only if it improves. A loss in percent is no training loss.
- Printed settings are not used as params.
"""
