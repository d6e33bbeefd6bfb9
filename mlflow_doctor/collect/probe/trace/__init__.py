"""The `trace` setting, for functions that need have nothing to do with torch."""
