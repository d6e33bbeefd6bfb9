"""One typed record for each kind of evidence, the store that holds them all, and the upgrades of old formats."""
