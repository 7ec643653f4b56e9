"""The one graph from a recipe to a published model, and the commands that walk part of it. No Prefect."""
