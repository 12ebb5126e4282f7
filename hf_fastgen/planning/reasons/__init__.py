"""The checks of the paths. Each `why_not_*` function returns a `Reason`, or None if its path is open."""
