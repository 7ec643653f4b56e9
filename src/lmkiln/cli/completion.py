"""What the shell offers for RECIPE and KEY=VALUE. Where we offer nothing, it completes file names."""

from pathlib import Path

import typer


def complete_recipe_argument(context: typer.Context, incomplete: str) -> list[str]:
    from lmkiln.recipe.loading import builtin_recipes
    from lmkiln.recipe.reference import recipe_keys

    given = list(context.params.get("arguments") or [])
    # bash makes three words of KEY=VALUE.
    if "=" in incomplete or given[-1:] == ["="]:
        return []
    offers = [*builtin_recipes(), *(path.name for path in Path.cwd().glob("*.y*ml") if path.stem != "prefect")]
    keys = [f"{key}=" for key, _, _ in recipe_keys()] if given else []
    matches = [offer for offer in offers + keys if offer.startswith(incomplete)]
    # After a lone match the shell would add a space, just where the value goes.
    return [*matches, f"{matches[0]}null"] if len(matches) == 1 and matches[0] in keys else matches
