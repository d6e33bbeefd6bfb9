"""Everything that speaks to MLflow: attach, read, write back, scan and watch."""
