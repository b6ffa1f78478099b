"""Lays a user's pod template over ours, as a strategic merge patch would."""

from typing import Any

# Items of these lists are matched by that key. The items of any other list are added to ours.
_MERGE_KEYS = {"containers": "name", "env": "name", "volumes": "name", "volumeMounts": "mountPath"}
_REPLACED_LISTS = {"command", "args"}
# An item of these lists is one choice among several, so a mix of two would be invalid.
_REPLACED_ITEMS = {"env", "volumes", "volumeMounts"}


def merge(ours: Any, theirs: Any, field: str = "") -> Any:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {key: merge(ours.get(key), value, key) for key, value in theirs.items()}
    if not (isinstance(ours, list) and isinstance(theirs, list)) or field in _REPLACED_LISTS:
        return theirs
    if field not in _MERGE_KEYS or not all(isinstance(item, dict) for item in theirs):
        return ours + theirs
    key = _MERGE_KEYS[field]
    items = {item[key]: item for item in ours}
    for item in theirs:
        name = str(item.get(key))
        items[name] = item if field in _REPLACED_ITEMS else merge(items.get(name), item)
    return list(items.values())
