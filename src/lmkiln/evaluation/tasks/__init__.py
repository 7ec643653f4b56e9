"""The user's own tests of a model. Each kind is one file and one line in `kinds.TASK_KINDS`."""
