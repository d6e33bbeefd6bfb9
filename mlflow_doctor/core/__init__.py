"""The plain data that every other room speaks: runs, series, diagnoses, reports and settings."""
