"""Text from documents and models, made safe for a terminal."""

import re


def printable(text: str, kept: str = "") -> str:
    """Control characters are shown, and not obeyed."""
    return re.sub("[\x00-\x1f\x7f-\x9f]", lambda found: found[0] if found[0] in kept else repr(found[0])[1:-1], text)
