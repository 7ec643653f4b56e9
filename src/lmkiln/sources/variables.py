"""${NAME} in a source. It is filled in only here, so that a secret lies in no recipe, parameter or record."""

import os
import re

from lmkiln.errors import KilnError

VARIABLE = re.compile(r"\$\{(\w+)\}")


def with_variables(location: str) -> str:
    def value(found: re.Match[str]) -> str:
        if not os.environ.get(found[1]):
            raise KilnError(
                f"The source names {found[0]}, which is not set. Set it in the project's .env or the shell."
            )
        return os.environ[found[1]]

    return VARIABLE.sub(value, location)
