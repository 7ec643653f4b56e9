"""The servers, the worker, schedules, and the care of a flow run."""
