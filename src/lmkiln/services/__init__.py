"""The Prefect server, worker and MLflow UI that run in the background."""
