"""What the graph behind a loss shows, just before backward."""
