"""Small real trainings whose right verdict is known, with the libraries that people use."""
