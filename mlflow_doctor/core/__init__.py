"""The plain data that every other package uses: runs, series, diagnoses, reports and settings."""
