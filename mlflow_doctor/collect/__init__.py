"""Collectors touch the world and return plain, serialisable evidence. They judge nothing."""
