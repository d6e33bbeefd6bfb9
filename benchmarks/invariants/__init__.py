"""Silent errors with their healthy twins, and varied healthy runs, each judged against small references."""
