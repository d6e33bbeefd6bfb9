"""Reads console output, whichever program printed it.

`lines` finds the names and numbers in one line, and `scanning` gathers those of all lines of the same shape.
`streams` joins the layouts that one print statement makes, `counters` puts their rows on steps, and `reader` turns
each training into a Log.
"""
