"""The one comparer of two runs, behind `compare`, a report's comparison and the rule `worse-than-reference`.

`profile` reads each run, `results`, `speed` and `differences` compare the two, and `answer` sums that up.
`settling` writes the `diff` command that ends it.
"""
