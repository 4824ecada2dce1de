"""Applies a list of depth rules, and records which rule gave the result.

A rule is a function with the `rule` decorator. Its label and the first paragraph of its docstring
are shown to users, so they state a fact about networks. It returns one of:

- None, if it does not apply. The next rule is applied.
- A value, which settles the question.
- An `Ambiguity`, if it applies but the tree could be read in two ways. The rest of its list is
  skipped.
- The `RuleResult` of another list. If that is ambiguous, this list continues, and falls back on it.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from typing import NamedTuple


class Reason(NamedTuple):
    """A rule's label, and the fact about networks on which it is based."""

    label: str
    description: str


REASONS: dict[Callable[..., object], Reason] = {}


def rule[F: Callable[..., object]](label: str) -> Callable[[F], F]:
    """Registers a depth rule under `label`, which `explain_depth` prints."""

    def register(function: F) -> F:
        first_paragraph = (inspect.getdoc(function) or "").partition("\n\n")[0]
        REASONS[function] = Reason(label, " ".join(first_paragraph.split()))
        return function

    return register


@dataclasses.dataclass(frozen=True)
class Ambiguity:
    """What the tree does not determine, as a sentence about the module."""

    message: str


@dataclasses.dataclass(frozen=True)
class RuleResult[T]:
    """A `value` and the rules that produced it.

    If the value is None, `ambiguity` gives the reason.
    """

    value: T | None
    reasons: tuple[Reason, ...] = ()
    ambiguity: str = ""


type Answer[T] = T | Ambiguity | RuleResult[T] | None
type Rule[Question, T] = Callable[[Question], Answer[T]]


def apply_rules[Question, T](
    rules: Iterable[Rule[Question, T]], question: Question
) -> RuleResult[T] | None:
    """Returns the result of the first rule that applies, or None if none does."""
    fallback: RuleResult[T] | None = None
    for rule_fn in rules:
        answer = rule_fn(question)
        if answer is None:
            continue
        if isinstance(answer, Ambiguity):
            return RuleResult(None, (REASONS[rule_fn],), answer.message)
        if not isinstance(answer, RuleResult):
            return RuleResult(answer, (REASONS[rule_fn],))
        if answer.value is not None:
            return answer
        fallback = fallback or answer
    return fallback


def get_value[T](result: RuleResult[T] | None) -> T | None:
    return None if result is None else result.value
