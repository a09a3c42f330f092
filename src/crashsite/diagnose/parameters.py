"""Tell whether crashes follow one parameter of a test."""


def deciding_parameter(
    crashed: list[dict[str, str]], survived: list[dict[str, str]]
) -> dict[str, list[str]]:
    """The parameter whose values separate the crashing cases of one test from the others.

    Empty if none does, or if several do and the cases cannot tell them apart. A parameter that
    has a new value in each case separates any outcomes, so it yields to one with fewer values.
    """
    if not crashed or not survived:
        return {}
    cases = crashed + survived
    separating: dict[int, list[str]] = {}
    for name in crashed[0]:
        if all(name in case for case in cases):
            bad, good = ({case[name] for case in side} for side in (crashed, survived))
            if not bad & good:
                separating.setdefault(len(bad | good), []).append(name)
    names = separating[min(separating)] if separating else []
    if len(names) != 1:
        return {}
    return {names[0]: list(dict.fromkeys(case[names[0]] for case in crashed))}
