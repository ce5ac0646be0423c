"""Parses each statement of a file with Lark, and explains those that fail."""

import re
import sys
import unicodedata
from functools import cache
from io import BytesIO

import lark
from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken

from stqla.cache import cached
from stqla.diagnostics import CellError, Diagnostic, Span, fault, suggest
from stqla.storage import data_folder
from stqla.syntax.builder import TreeBuilder, identifier, span_of, stray
from stqla.syntax.limits import MAX_NESTING, MAX_STATEMENTS
from stqla.syntax.statements import CONTINUES, KEYWORDS, statements
from stqla.syntax.tree import CellTree, FileTree, Statement

MAX_FAULTS = 100  # past this, the file is probably not a cell at all

_LIKE_A_HEADER = re.compile(r"\s*(cell\b|(?!(def|assume)\b)\w+\s+\w+\s*\()")
HEADER_ADVICE = "a cell starts with a line such as `cell Name(x: X) -> h: H`"
# Habits from other notations, and what to write for each. The first one that matches counts.
_HABITS = {
    r"^\s*use\s*['‘“„]": 'a path goes in straight double quotes, as in `use "blocks.cell"`',
    r"^\s*cell\b.*->.*[\w)]:(\n|$)": "a header has no colon at its end",
    r"^\s*(import|from|include)\s+[\w\"]": 'write `use gru` or `use "blocks.cell"`',
    r"^\s*def\s[^=]*\)\s*(:|->)|^\s*return\b": "a function is one expression: `def f(a) = 2 * a`",
    r"//": "write `/` to divide, and `#` for a comment",
    r"[-+*/]=": "a name has one equation, as in `h[t] = h[t-1] + ...`",
    r"\w\(t(-\d+)?\)": "a step goes in square brackets, as in `h[t-1]`",
    r"\[[^\[\]]*;": "join vectors with commas, as in `[h[t-1], x]`",
    r"\w\[[^\[\]]*:": "`a, b = split(z, H, H)` cuts a vector, and `at(v, K, i)` takes one entry",
    r"(:|->)\s*\(?\d": "a shape names spaces: declare `size N = 64`, and write `N`",
    r"^\s*(init\s+)?\w+\[-?\d+\]\s*=": "`init h = ...` gives the value before the first step",
    r"^\s*\w+\[t\s*\+\s*1\]\s*=": "count from one step later, as in `h[t] = h[t-1] + ...`",
    r"\bif\b.*\belse\b": "write `where(condition, a, b)`",
    r"\s(and|or)\s|[&|]": "a comparison gives 0 or 1, so write `a * b` for and, `max(a, b)` for or",
    r"\.(t|transpose)\(": "a transpose is written `W.T`",
    r"^[^(\[]*=[^(\[]*\b\d+,\d": "a number has a decimal point, as in `0.5`",
}
# Lark's names for the tokens that a message may ask for.
_EXPECTED = {
    "NAME": "a name",
    "EQUAL": "`=`",
    "LPAR": "`(`",
    "RPAR": "`)`",
    "RSQB": "`]`",
    "COLON": "`:`",
    "COMMA": "`,`",
    "_ARROW": "`->`",
    "T": "`T`",
    "PATH": "a path in quotes",
    "AT": "an operator",
    "$END": "the end of the statement",
}


def clean(text: str) -> str:
    """The text with no byte-order mark and one kind of line ending. Spans refer to this."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def parse_file(text: str, lines_before: int = 0) -> FileTree:
    """The functions and cells in clean text.

    A fault within a cell is kept in its `faults`, so that its other statements can still be
    checked. A fault anywhere else is raised.
    """
    cells: list[CellTree] = []
    uses: list[Statement] = []
    functions: list[Statement] = []
    faults: list[Diagnostic] = []
    for line, source in statements(text):
        try:
            parsed = _parse_statement(source, lines_before + line)
        except CellError as error:
            faults += (_with_habit(found, source) for found in error.faults)
            if len(faults) >= MAX_FAULTS:
                break
            if cells and not _LIKE_A_HEADER.match(source):
                cells[-1].faults.append(faults[-1])
                cells[-1].unclear.update(_subjects(source, cells[-1]))
            continue
        if isinstance(parsed, CellTree):
            cells.append(parsed)
        elif parsed[0].kind == "use":
            uses += parsed
        elif cells:
            cells[-1].statements.extend(parsed)
        elif parsed[0].kind == "def":
            functions += parsed
        elif not faults:
            faults.append(Diagnostic("this statement is in no cell", parsed[0].span, HEADER_ADVICE))
        if cells and len(cells[-1].statements) > MAX_STATEMENTS:
            message = f"a cell may have at most {MAX_STATEMENTS:,} equations and declarations"
            faults.append(Diagnostic(message, cells[-1].statements[MAX_STATEMENTS].span))
            break
    named: dict[str, CellTree] = {}
    for cell in cells:
        if (first := named.setdefault(cell.name, cell)) is not cell:
            labels = ((first.span, "the first"),)
            faults.append(Diagnostic(f"two cells are named `{cell.name}`", cell.span, "", labels))
    if len(faults) > sum(len(cell.faults) for cell in cells):
        raise CellError(*faults)
    return FileTree(uses, functions, named)


def _with_habit(found: Diagnostic, source: str) -> Diagnostic:
    """The fault, with better advice if the statement shows a habit from another notation."""
    habits = (advice for pattern, advice in _HABITS.items() if re.search(pattern, source))
    return found._replace(help=next(habits, found.help))


def _subjects(source: str, cell: CellTree) -> list[str]:
    """The names that a statement with bad syntax may have been about."""
    left_sides = unicodedata.normalize("NFKC", re.sub("=[^,;]*", " ", source))
    names = re.findall(r"[\w\u0300-\u036f]+", left_sides)
    # A line that starts with an operator was meant to continue the statement before.
    return [*names, cell.statements[-1].name] if source.lstrip().startswith(CONTINUES) else names


@cache
def _lark() -> Lark:
    """The parser. Its tables are cached on disk, as building them takes longer than parsing."""

    def build() -> bytes:
        grammar = (data_folder("grammar") / "cell.lark").read_text(encoding="utf-8")
        Lark(grammar, parser="lalr", transformer=TreeBuilder()).save(saved := BytesIO())
        return saved.getvalue()

    return Lark.load(BytesIO(cached(f"parser {lark.__version__} {sys.version}", build)))


def _parse_statement(source: str, line: int) -> CellTree | list[Statement]:
    """Feeds Lark one token at a time, to move each to its line of the file and count brackets."""
    parser = _lark().parse_interactive(source)
    seen: list[Token] = []
    brackets: list[Token] = []
    try:
        for token in parser.iter_parse():
            token.line = span_of(token).line + line - 1
            seen.append(token)
            if token.type in ("LPAR", "LSQB"):
                brackets.append(token)
                if len(brackets) > MAX_NESTING:
                    raise fault(f"brackets may nest at most {MAX_NESTING} deep", span_of(token))
            elif token.type in ("RPAR", "RSQB") and brackets:
                brackets.pop()
        return parser.feed_eof(seen[-1])
    except UnexpectedCharacters as error:
        raise stray(error.char, error.line + line - 1, error.column) from None
    except UnexpectedToken as error:
        token = error.token
        if token.type == "$END" and brackets:
            raise fault(f"this `{brackets[-1]}` is never closed", span_of(brackets[-1])) from None
        if seen and token is seen[-1]:
            seen.pop()
        elif token.type != "$END":  # the lexer refused it, so the loop has not seen it
            token.line += line - 1
        raise _unexpected(token, seen, error.expected) from None


def _unexpected(token: Token, before: list[Token], expected: set[str]) -> CellError:
    """Explains a token that cannot follow those before it."""
    if token.type == "NAME":
        identifier(token)  # a symbol that the language lacks looks like a name to the lexer
    if not before:
        advice = "to continue a statement, put the operator at the end of the line before"
        advice = advice if token.endswith(CONTINUES) else ""
        return fault(f"a statement cannot start with `{token}`", span_of(token), advice)
    last = before[-1]
    if len(before) == 1 and last.type == token.type == "NAME":
        advice = suggest(last, KEYWORDS) or f"the keywords are {', '.join(KEYWORDS)}"
        return fault(f"`{last}` is not a keyword", span_of(last), advice)
    assigned = any(other.type == "EQUAL" for other in before)
    if token.type == "$END":
        end = span_of(last).end_column
        found, span = "the end of the statement", Span(last.line or 1, end, last.line or 1, end)
    else:
        found, span = f"`{token.strip()}`", span_of(token)
    advice = HEADER_ADVICE if before[0].type == "_CELL" else ""
    if "NUMBER" in expected:
        wanted = "an expression"
    elif before[0].type == "_ASSUME" and not any(t.type == "COMPARISON" for t in before):
        wanted, advice = "a comparison", "write, for example, `assume g <= 0`"
    elif assigned or before[0].type == "_ASSUME":
        wanted = "an operator"
        if token.type in ("NAME", "NUMBER", "LPAR"):
            advice = "write `*` for a coordinatewise product, and `@` to apply a matrix"
        elif token.type == "COMPARISON":
            return fault("comparisons do not chain", span, "write `(a < b) * (b < c)`")
        elif token.type == "LSQB":
            advice = "only a name can be read at a step: give this value an equation"
        elif token.type in ("RPAR", "RSQB"):
            return fault(f"this `{token}` matches no opening bracket", span)
    else:
        wanted = " or ".join(_acceptable(before)) or "something else"
    return fault(f"expected {wanted}, found {found}", span, advice)


def _acceptable(before: list[Token]) -> list[str]:
    """What could come next. The error's own list also has tokens that fit only other contexts."""
    parser = _lark().parse_interactive("")
    for token in before:
        parser.feed_token(token)
    accepted = parser.accepts()
    return [words for kind, words in _EXPECTED.items() if kind in accepted]
