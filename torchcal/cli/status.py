"""The exit statuses of the commands."""

BAD_INPUT = 2
NOT_CONVERGED = 3
INTERRUPTED = 130
