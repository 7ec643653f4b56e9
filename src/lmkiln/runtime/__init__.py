"""What every layer needs: the environment, processes, progress, errors."""
