"""The planner, and one module for each execution path."""
