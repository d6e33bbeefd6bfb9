"""What every dry run does inside each Python process of the command."""
