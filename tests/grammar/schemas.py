"""Schemas that a model of noise finishes soon, and schemas that must be refused."""

ORDER = {
    "type": "object",
    "properties": {
        "dish": {"enum": ["soup", "crêpe", "寿司"]},
        "counts": {
            "type": "array",
            "items": {"$ref": "#/$defs/Item"},
            "minItems": 6,
            "maxItems": 8,
        },
        "note": {"type": "string", "maxLength": 30},
    },
    "required": ["dish", "counts", "note"],
    "additionalProperties": False,
    "$defs": {"Item": {"type": "integer", "minimum": 0, "maximum": 99}},
}


def nested(depth):
    return '{"items":' * depth + "{}" + "}" * depth


def chained(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


# With words of their refusals.
BAD = [
    ("{not json", "cannot be read"),
    ({"type": "text"}, "text"),
    ({"type": "array", "uniqueItems": True}, "uniqueItems"),
    ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
    ({"$ref": "another.json"}, "another.json"),
    (nested(5000), "recursion limit"),
    (chained(6000), "nested too deeply"),  # llguidance overflows its stack
    ({"description": "x" * 300_000}, "the most is"),
]
SLOW = {"anyOf": [{"pattern": rf"(?i)^\p{{L}}{n}\p{{Ll}}$"} for n in range(5000)]}
