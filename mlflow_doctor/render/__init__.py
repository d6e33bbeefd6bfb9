"""Displays of a report: console, Markdown and HTML."""
