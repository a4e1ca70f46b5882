"""Pseudo-random file mutations, at the byte level or in one structured field."""

import json
from contextlib import suppress
from random import Random

import onnx

SMALL_INTEGERS = (0, 0, 1, 1, 2, 3, 4, 7, 16, -1, -2, -5)
INTEGERS = (*SMALL_INTEGERS, 255, 65_536, 2**31 - 1, -(2**31), 2**40, 2**63 - 1)
FLOATS = (0.0, -1.0, 0.5, 1e-30, 1e30, float("inf"), float("nan"))
VALUES = (*INTEGERS, *FLOATS, 10**400, None, True, "", "x", "\x1b[2J\ud800", [], [[]], {}, {"a": 1})
LOG_KEYWORDS = (
    "winograd",
    "skip_zeros",
    "direct",
    "generic",
    "ok",
    "wrong",
    "trial",
    "final",
    "model",
)
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas()})


def mutate_bytes(data: bytes, rng: Random) -> bytes:
    for _ in range(rng.choice((1, 1, 2, 4))):
        max_offset = min(len(data), rng.choice((160, len(data))))  # often only a header
        index = rng.randrange(max_offset or 1)
        before, after, length = data[:index], data[index:], rng.choice((1, 1, 2, 8, 64))
        data = before + rng.choice(
            (
                b"",
                after[length:],
                after[:length] + after,
                rng.randbytes(length) + after[length:],
                bytes(byte ^ 1 << rng.randrange(8) for byte in after[:1]) + after[1:],
                rng.choice((b"\0", b"\xff", b"9", b"-")) * length + after[length:],
            )
        )
    return data


def mutate_model(data: bytes, rng: Random) -> bytes:
    if rng.random() < 0.25:
        return mutate_bytes(data, rng)
    model = onnx.load_model_from_string(data)
    for _ in range(rng.choice((1, 1, 2))):
        fields_by_name = {}  # Sample uniformly over field names, not field instances.
        for message, field in _iter_fields(model):
            fields_by_name.setdefault(field.full_name, []).append((message, field))
        if fields_by_name:
            _mutate_field(
                *rng.choice(rng.choice(list(fields_by_name.values()))), fields_by_name, rng
            )
    return model.SerializeToString()


def _iter_fields(message):
    for field, value in message.ListFields():
        if field.name not in ("doc_string", "producer_name", "metadata_props", "graph"):
            yield message, field
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from _iter_fields(child)


def _mutate_field(message, field, fields_by_name, rng: Random) -> None:
    value = getattr(message, field.name)
    if not field.is_repeated:
        if field.message_type or rng.random() < 0.1:
            message.ClearField(field.name)
        else:
            with suppress(ValueError):  # out of the field's range: leave it unchanged
                setattr(message, field.name, _choose_replacement(value, field, fields_by_name, rng))
        return
    index, sample = rng.randrange(len(value)), rng.random()
    if sample < 0.2 or (field.message_type and sample < 0.6):
        del value[index]
    elif sample < 0.35 or field.message_type:
        value.append(value[index])
    else:
        with suppress(ValueError):
            value[index] = _choose_replacement(value[index], field, fields_by_name, rng)


def _choose_replacement(value, field, fields_by_name, rng: Random):
    if isinstance(value, bytes):
        return mutate_bytes(value, rng)
    if isinstance(value, float):
        return rng.choice(FLOATS)
    if isinstance(value, int):
        return rng.choice((value + rng.choice((-1, 1)), rng.choice(INTEGERS)))
    if field.name == "op_type":
        return rng.choice(OPERATORS)
    existing_values = [
        getattr(message, field.name) for message, _ in fields_by_name[field.full_name]
    ]
    return rng.choice(
        [
            "",
            *(
                x
                for existing in existing_values
                for x in (existing if field.is_repeated else [existing])
            ),
        ]
    )


def mutate_log(data: bytes, rng: Random) -> bytes:
    if rng.random() < 0.3:
        return mutate_bytes(data, rng)
    records = [json.loads(line) for line in data.splitlines()]
    for _ in range(rng.choice((1, 1, 3))):
        container, key = records, rng.randrange(len(records))
        while isinstance(inner := container[key], dict | list) and inner and rng.random() < 0.9:
            container = inner
            key = rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
        container[key] = json.loads(json.dumps(rng.choice(VALUES + LOG_KEYWORDS)))
        if container is not records and rng.random() < 0.15:
            del container[key]
    return "".join(json.dumps(record) + "\n" for record in records).encode()
