"""Records which code a run ran and how it was started, so that `compare` can tell two runs apart.

It keeps the name and a hash of the script, of each module of the user's that it imported, and of each settings file on
its command line. One that was edited and not added to git is marked `uncommitted`.
"""
