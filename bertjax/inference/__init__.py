"""The public `Model`, the `predict` command, and exports. What each task computes is in `tasks/`."""
