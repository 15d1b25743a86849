"""Finds entities in a sequence of tags, under the schemes IO, IOB, IOE, BIOES, BILOU, BMES and BMEWO."""

import re

from trainer.errors import UserError, some

# For each tag of an entity: whether it begins (B), continues (I), ends (E) or is the whole (S), and the entity's type.
Scheme = dict[str, tuple[str, str]]

_PLACES = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S", "W": "S"}
_OUTSIDE = {"o", "0", "_", "out", "outside", "other", "none"}
_UNTYPED = "entity"
_FORMS = (r"(?P<place>[A-Za-z])(?:[-_:.](?P<type>.+))?", r"(?P<type>.+)[-_:.](?P<place>[A-Za-z])")


def read_scheme(classes: list[str]) -> Scheme:
    """Return an empty scheme for tags that mark no entities, such as parts of speech."""
    names = [name for name in classes if name.lower() not in _OUTSIDE]
    for form in _FORMS:
        matches = {name: re.fullmatch(form, name) for name in names}
        parts = {name: (found["place"].upper(), found["type"] or _UNTYPED) for name, found in matches.items() if found}
        scheme = {name: (_PLACES[place], kind) for name, (place, kind) in parts.items() if place in _PLACES}
        is_whole = len(scheme) == len(names) > 0
        has_typed_beginning = any(place == "B" and kind != _UNTYPED for place, kind in scheme.values())
        if not is_whole and not (has_typed_beginning and (form == _FORMS[0] or 2 * len(scheme) > len(names))):
            continue
        kinds = {kind for _, kind in scheme.values()}
        if unclear := [name for name, (_, kind) in parts.items() if name not in scheme and kind in kinds]:
            raise UserError(
                f"the tags {some(unclear)} do not say where in an entity a word is. Begin them with B-, I-, E- or S-."
            )
        return {name: scheme.get(name, ("I", name)) for name in names}
    return {name: ("I", name) for name in names} if "O" in classes else {}


def entities(tags: list[str], scheme: Scheme) -> list[tuple[str, int, int]]:
    """Return each entity's type, start and stop. As in CoNLL's script, an I- tag that follows no B- begins one."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for number, tag in enumerate(tags):
        if tag not in scheme:
            is_open = False
            continue
        place, kind = scheme[tag]
        goes_on = is_open and place in "IE" and found[-1][0] == kind
        found.append((kind, found.pop()[1] if goes_on else number, number + 1))
        is_open = place in "BI"
    return found
