"""English stop words, and the conversion of class names to words."""

import re

_STOP_WORDS = """
a about after all also an and any are as at be because been before being between both
but by can could did do does during each for from had has have he her his how however if in into is
it its may might more most much of often on one only or other over s same she should so some such
than that the their them then there these they this those though through to under up usually very
was were what when where which while who will with would"""
STOP_WORDS = frozenset(_STOP_WORDS.split())


def humanize_name(name: str) -> str:
    """Convert a class name to words: `017.Black_tern` becomes `Black tern`."""
    return re.sub(r"[_+\s]+", " ", re.sub(r"^\d+[._](?=[^\W\d])", "", name)).strip()
