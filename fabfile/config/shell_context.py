"""Finds out, for each position in a POSIX shell script, which quoting is in force there."""

import re
from dataclasses import dataclass
from enum import Enum


class Context(Enum):
    BARE = "bare"
    SINGLE = "single quotes"
    DOUBLE = "double quotes"
    COMMENT = "a comment"
    ARITHMETIC = "$((…))"
    BACKTICKS = "backticks"
    HERE_DOCUMENT = "a here-document"


NOT_TEXT = {Context.ARITHMETIC, Context.BACKTICKS, Context.HERE_DOCUMENT}
"""Where a shell may read inserted text as syntax."""

_HERE = re.compile(r"""<<(-?)[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|<>()'"])+)""")
_CASE = re.compile(r"case\s+\S.*?\sin\b|esac\b", re.S)
_BETWEEN_WORDS = " \t\n;&|()"


@dataclass
class _Frame:
    context: Context
    closer: str = ""
    parentheses: int = 0
    cases: int = 0
    in_double_quotes: bool = False


def contexts_of(script: str) -> list[Context]:
    return _Scanner(script).scan()


class _Scanner:
    def __init__(self, script: str) -> None:
        self.script = script
        self.found: list[Context] = []
        self.frames = [_Frame(Context.BARE)]
        self.here_documents: list[tuple[str, bool]] = []

    def scan(self) -> list[Context]:
        while len(self.found) < len(self.script):
            self._step(len(self.found), self.frames[-1])
        return self.found

    def _take(self, count: int, context: Context | None = None) -> None:
        outer = next((frame.context for frame in self.frames if frame.context in NOT_TEXT), None)
        self.found += [outer or context or self.frames[-1].context] * count

    def _open(self, opener: str, context: Context, closer: str) -> None:
        outer = self.frames[-1]
        quoted = closer == "}" and (outer.context is Context.DOUBLE or outer.in_double_quotes)
        self._take(len(opener))
        self.frames.append(_Frame(context, closer, in_double_quotes=quoted))

    def _step(self, at: int, frame: _Frame) -> None:
        script, char = self.script, self.script[at]
        nested = frame.parentheses or frame.cases
        if frame.closer and script.startswith(frame.closer, at) and not nested:
            self._take(len(frame.closer))
            self.frames.pop()
        elif frame.context is Context.SINGLE:
            self._take(1)
        elif char == "\\" or script.startswith("$$", at):
            self._take(2)
        elif frame.context is Context.BACKTICKS:
            self._take(1)
        elif script.startswith("$((", at):
            self._open("$((", Context.ARITHMETIC, "))")
        elif script.startswith("$(", at):
            self._open("$(", Context.BARE, ")")
        elif script.startswith("${", at):
            self._open("${", Context.BARE, "}")
        elif char == "`":
            self._open("`", Context.BACKTICKS, "`")
        elif frame.context is Context.DOUBLE:
            self._take(1)
        elif char == '"':
            self._open('"', Context.DOUBLE, '"')
        elif char == "'" and not frame.in_double_quotes:
            self._open("'", Context.SINGLE, "'")
        elif frame.closer == "}":
            self._take(1)
        else:
            self._syntax(at, frame)

    def _syntax(self, at: int, frame: _Frame) -> None:
        script, char = self.script, self.script[at]
        in_command = frame.context is Context.BARE
        starts_word = in_command and (at == 0 or script[at - 1] in _BETWEEN_WORDS)
        if starts_word and char == "#":
            self._take(len(script[at:].partition("\n")[0]), Context.COMMENT)
        elif script.startswith("<<<", at):
            self._take(3)
        elif in_command and (here := _HERE.match(script, at)):
            self.here_documents.append((re.sub(r"""['"\\]""", "", here[2]), bool(here[1])))
            self._take(len(here[0]), Context.HERE_DOCUMENT)
        elif char == "\n":
            self._take(1)
            self._here_bodies()
        else:
            if starts_word and (keyword := _CASE.match(script, at)):
                frame.cases = max(0, frame.cases + (-1 if keyword[0] == "esac" else 1))
            frame.parentheses = max(0, frame.parentheses + {"(": 1, ")": -1}.get(char, 0))
            self._take(1)

    def _here_bodies(self) -> None:
        for delimiter, strip_tabs in self.here_documents:
            for line in self.script[len(self.found) :].split("\n"):
                self._take(len(line) + 1, Context.HERE_DOCUMENT)
                if (line.lstrip("\t") if strip_tabs else line) == delimiter:
                    break
        self.here_documents.clear()
