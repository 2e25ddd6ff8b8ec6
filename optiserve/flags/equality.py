"""When two settings are the same. Python's `==` will not do, as it takes `true` for 1."""

import json

from optiserve.records.candidate import FlagValue, Settings


def same_value(a: FlagValue, b: FlagValue) -> bool:
    """Return whether a server would take two values alike: 1 is 1.0, but it is not `true`."""
    return a == b and isinstance(a, bool) == isinstance(b, bool)


def changed(before: Settings, after: Settings) -> list[str]:
    """Return the names whose values differ, in order. An unset name counts as None."""
    names = sorted({*before, *after})
    return [name for name in names if not same_value(before.get(name), after.get(name))]


def settings_key(settings: Settings) -> str:
    """Return a text that is equal for two mappings just if nothing has `changed` between them."""
    whole = {k: int(v) for k, v in settings.items() if isinstance(v, float) and v.is_integer()}
    given = {name: value for name, value in settings.items() if value is not None}
    return json.dumps(given | whole, sort_keys=True)
