"""One function `(Case) -> Outcome` for each implementation. They run in the worker process."""
