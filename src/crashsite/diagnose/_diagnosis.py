"""Make the record of a crash: identify it, then mask its secrets, and only then cut its text."""

from typing import Protocol, TypeVar

from msgspec import structs

from crashsite.diagnose._cause import explain
from crashsite.diagnose._frames import blame
from crashsite.diagnose._kind import classify
from crashsite.diagnose._knowledge import BUILT_IN
from crashsite.diagnose._match import known_cause
from crashsite.diagnose._schema import Knowledge, group_id
from crashsite.diagnose._signature import sign
from crashsite.model import MASK, Crash, Environment, Evidence

T = TypeVar("T")
_LONGEST_OUTPUT_LINE, _LONGEST_MESSAGE_LINE = 800, 4096


class Masking(Protocol):
    """What a diagnosis needs of `crashsite.redact.Redactor`."""

    def record(self, record: T) -> T: ...

    def everywhere(self, text: str) -> str: ...


def diagnose(
    evidence: Evidence,
    environment: Environment | None = None,
    knowledge: Knowledge = BUILT_IN,
    masking: Masking | None = None,
) -> Crash:
    """The kind, the known cause and the group come from the evidence as it is.

    All text comes from the masked evidence, because a secret that has been cut or rewritten, as in
    a cause or a signature, can no longer be recognised.
    """
    environment = environment or Environment()
    kind = classify(evidence, knowledge)
    rule = known_cause(evidence, kind, environment, knowledge)
    blamed = blame(evidence.native_stack, knowledge)
    keys = identity = sign(evidence, kind, blamed, knowledge)
    former = [identity.former]
    if masking:
        said = evidence.message and masking.everywhere(evidence.message)
        test = evidence.test and masking.everywhere(evidence.test)
        blunt = sign(structs.replace(evidence, message=said, test=test), kind, blamed, knowledge)
        former.append(masking.everywhere(blunt.former or blunt.signature))
        evidence = masking.record(evidence)
        blamed = blame(evidence.native_stack, knowledge)
        keys = sign(evidence, kind, blamed, knowledge)
    evidence = structs.replace(
        evidence,
        message=_shortened(evidence.message, _LONGEST_MESSAGE_LINE),
        output=_shortened(evidence.output, _LONGEST_OUTPUT_LINE),
    )
    cause, advice = explain(evidence, kind, rule, environment, knowledge)
    crash = Crash(
        **{name: getattr(evidence, name) for name in Evidence.__struct_fields__},
        kind=kind,
        native_module=blamed.innermost.module if blamed.innermost else None,
        cause=cause,
        advice=advice,
        signature=keys.signature,
        strength=identity.strength,
        group=group_id(identity.signature),
        native_key=keys.native,
        python_key=keys.python,
        aliases=sorted({group_id(each) for each in former if each and each != identity.signature}),
    )
    return labelled(crash, knowledge)


def diagnose_again(old: Crash, environment: Environment | None, knowledge: Knowledge) -> Crash:
    """Diagnose a stored crash by today's rules. If its id changes, the old one becomes an alias."""
    new = diagnose(old, environment, knowledge)
    hidden = old.group != group_id(old.signature) and MASK in repr(old)
    if hidden or (MASK in (old.message or "") and new.kind != old.kind):
        # Its identity came from text that is now masked, so it cannot be computed again.
        return labelled(structs.replace(old, known_issue=None), knowledge)
    aliases = sorted({*old.aliases, *new.aliases, old.group} - {new.group})
    return labelled(structs.replace(new, aliases=aliases, environment=old.environment), knowledge)


def labelled(crash: Crash, knowledge: Knowledge) -> Crash:
    """With the link under which the project lists it, by either of its keys or any of its ids."""
    issue = knowledge.issue(crash.signature, crash.group, crash.python_key, *crash.aliases)
    return structs.replace(crash, known_issue=issue) if issue else crash


def _shortened(text: str | None, longest: int) -> str | None:
    """Leave out the middle of each line that is too long."""
    half = longest // 2 - 3
    return text and "\n".join(
        line if len(line) <= longest else f"{line[:half]} ... {line[-half:]}"
        for line in text.split("\n")
    )
