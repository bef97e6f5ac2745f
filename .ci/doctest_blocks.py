"""A Griffe extension that fences doctests, which Markdown would render as nested quotations."""

import re

import griffe

DOCTEST = re.compile(r"^( *)>>> .*(?:\n.+)*", re.MULTILINE)


class FenceDoctests(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = DOCTEST.sub(r"\1```pycon\n\g<0>\n\1```", obj.docstring.value)
