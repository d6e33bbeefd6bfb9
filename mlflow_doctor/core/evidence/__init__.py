"""One typed record for each kind of evidence, and its stored form."""
