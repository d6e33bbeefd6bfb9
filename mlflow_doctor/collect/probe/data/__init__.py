"""The batches that the loop trains on, and where they come from."""
