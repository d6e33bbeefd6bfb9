"""Facts about a run that several curve rules share. Each is a function of the Run, computed once by `Run.derive`."""
