"""SQL as TensorFlow ops, from the tree that DuckDB's parser gives and by DuckDB's rules for types."""

import decimal
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from shardwright.steps.sql.syntax import Node, children, function_of, text_of

_COMPARISONS = {
    "COMPARE_EQUAL": tf.equal,
    "COMPARE_NOTEQUAL": tf.not_equal,
    "COMPARE_LESSTHAN": tf.less,
    "COMPARE_LESSTHANOREQUALTO": tf.less_equal,
    "COMPARE_GREATERTHAN": tf.greater,
    "COMPARE_GREATERTHANOREQUALTO": tf.greater_equal,
}
_NAMED_ALIKE = ("sqrt", "exp", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh")
_OF_DOUBLES: dict[tuple[str, int], Callable[..., Any]] = {
    **{(name, 1): getattr(tf.math, name) for name in _NAMED_ALIKE},
    ("ln", 1): tf.math.log,
    **dict.fromkeys([("log", 1), ("log10", 1)], lambda x: _logarithm(x, 10)),
    ("log2", 1): lambda x: _logarithm(x, 2),
    ("log", 2): lambda base, x: tf.math.log(x) / tf.math.log(base),
    **{(name, 2): tf.pow for name in ("pow", "power", "**", "^")},
    ("atan2", 2): tf.atan2,
    ("radians", 1): lambda x: x * (math.pi / 180),
    ("degrees", 1): lambda x: x * (180 / math.pi),
}
_FLOATS = {"double": tf.float64, "float8": tf.float64, "float": tf.float32, "real": tf.float32}
_INT_BITS = {"bigint": 63, "int64": 63, "int8": 63, "integer": 31, "int": 31, "smallint": 15, "tinyint": 7}
_MOST_SCALE = 9


class NoOpError(Exception):
    """Its argument names what plain ops cannot do."""


class Value(NamedTuple):
    """A batch of values, with a flag for each row that has one. Integers and decimals are both int64."""

    values: Any
    present: Any
    scale: int = 0  # How many of an int64's digits lie after the point.
    is_null: bool = False  # Whether it is a bare NULL, which takes the type of its neighbours.
    per_day: int = 0  # Of a date or a timestamp, how many of its units make a day.


def translate(node: Node, columns: Mapping[str, Value], rows: Any) -> Value:
    """`columns` are by the names that the expression spells, and `rows` is the shape of a batch."""
    kind, name = node["type"], function_of(node)
    if kind == "COLUMN_REF" and len(node["column_names"]) == 1:
        return columns[node["column_names"][0]]
    if kind == "VALUE_CONSTANT":
        return _constant(node, rows)
    if kind == "LAMBDA":
        raise NoOpError("a lambda")
    given = [translate(child, columns, rows) for child in children(node)]
    always = tf.fill(rows, True)
    if any(each.per_day for each in given):
        if len(given) > 1 or node.get("schema") or name not in (parts := _parts_of(given[0])):
            raise NoOpError(f"{name}() of a time" if name.isidentifier() else "an operator on a time")
        return Value(parts[name], given[0].present)
    if kind in _COMPARISONS:
        return _compared(kind, *given)
    if kind == "COMPARE_BETWEEN":
        low = _compared("COMPARE_GREATERTHANOREQUALTO", given[0], given[1])
        return _all([low, _compared("COMPARE_LESSTHANOREQUALTO", given[0], given[2])])
    if kind in ("COMPARE_IN", "COMPARE_NOT_IN"):
        absent = _all([_compared("COMPARE_NOTEQUAL", given[0], other) for other in given[1:]])
        return _not(absent) if kind == "COMPARE_IN" else absent
    if kind in ("CONJUNCTION_AND", "CONJUNCTION_OR"):
        return _all(given) if kind == "CONJUNCTION_AND" else _not(_all(list(map(_not, given))))
    if kind == "OPERATOR_NOT":
        return _not(given[0])
    if kind in ("OPERATOR_IS_NULL", "OPERATOR_IS_NOT_NULL"):
        return Value(~given[0].present if kind == "OPERATOR_IS_NULL" else given[0].present, always)
    if kind == "CASE_EXPR" or name == "if":
        return _first([*map(_holds, given[:-1:2]), always], [*given[1::2], given[-1]])
    if kind == "OPERATOR_COALESCE" or name == "ifnull":
        return _first([each.present for each in given], given)
    if kind == "OPERATOR_CAST":
        return _cast(given[0], node["type_expr"]["type_name"].lower())
    if kind != "FUNCTION" or node.get("schema"):
        raise NoOpError(f"{name}()" if name else kind.removeprefix("OPERATOR_").replace("_", " "))
    if name == "pi":
        return Value(tf.fill(rows, tf.constant(math.pi, tf.float64)), always)
    return _call(name, given)


def as_float(value: Value, dtype: Any = tf.float64) -> Any:
    if value.values.dtype == tf.string:
        raise NoOpError("text as a number")
    if not value.scale:
        return tf.cast(value.values, dtype)
    return tf.cast(divided(tf.cast(value.values, tf.float64), 10.0**value.scale), dtype)


def divided(dividends: Any, divisors: Any) -> Any:
    """TensorFlow turns a plain division by a constant into a product, which can differ in the last bit."""
    return tf.math.xdivy(dividends, tf.convert_to_tensor(divisors, dividends.dtype))


def asserting(holds: Any, problem: str, values: Any) -> Any:
    with tf.control_dependencies([tf.Assert(tf.reduce_all(holds), [problem])]):
        return tf.identity(values)


def _parts_of(time: Value) -> dict[str, Any]:
    """By the names of SQL's functions, in UTC. Years are counted from March, so a leap day comes last."""
    days, seconds = time.values // time.per_day, time.values % time.per_day // 10**6
    centuries, in_century = _divmod(4 * (days + 719_468) + 3, 146_097)
    years, in_year = _divmod(in_century // 4 * 4 + 3, 1461)
    months, in_month = _divmod(in_year // 4 * 5 + 2, 153)
    month = (months + 2) % 12 + 1
    return {
        "year": 100 * centuries + years + months // 10,
        "quarter": (month + 2) // 3,
        "month": month,
        **dict.fromkeys(("day", "dayofmonth"), in_month // 5 + 1),
        **dict.fromkeys(("dayofweek", "weekday"), (days + 4) % 7),
        "isodow": (days + 3) % 7 + 1,
        "hour": seconds // 3600,
        "minute": seconds // 60 % 60,
        "second": seconds % 60,
    }


def _divmod(numbers: Any, divisor: int) -> tuple[Any, Any]:
    return numbers // divisor, numbers % divisor


def _constant(node: Node, rows: Any) -> Value:
    kind, text, always = node["literal"]["kind"], node["literal"].get("text", ""), tf.fill(rows, True)
    if kind == "NULL_LITERAL":
        return Value(tf.zeros(rows, tf.int64), ~always, is_null=True)
    if kind in ("STRING", "BOOLEAN"):
        return Value(tf.fill(rows, text_of(node) if kind == "STRING" else text == "true"), always)
    if kind not in ("INTEGER", "NUMERIC"):
        raise NoOpError(f"the constant {text}")
    scale = len(text.partition(".")[2])
    is_exact = "e" not in text.lower() and scale <= _MOST_SCALE
    if not is_exact or abs(digits := int(decimal.Decimal(text).scaleb(scale))) >> 63:
        return Value(tf.fill(rows, tf.constant(float(text), tf.float64)), always)
    return Value(tf.fill(rows, tf.constant(digits, tf.int64)), always, scale)


def _alike(given: Sequence[Value]) -> list[Value]:
    """In the one type that SQL would give them all."""
    types = {each.values.dtype for each in given if not each.is_null} or {tf.int64}
    if tf.string in types and len(types) > 1:
        raise NoOpError("text together with numbers")
    dtype = next(type for type in (tf.string, tf.float64, tf.float32, tf.int64, tf.bool) if type in types)
    scale = max(each.scale for each in given) if dtype == tf.int64 else 0

    def converted(each: Value) -> Any:
        if each.is_null:
            return tf.zeros(tf.shape(each.values), dtype)
        if dtype == tf.int64 and each.scale < scale:
            factor = tf.constant(10 ** (scale - each.scale), dtype)
            return _checked(tf.multiply, tf.cast(each.values, dtype), factor)
        return as_float(each, dtype) if dtype.is_floating else tf.cast(each.values, dtype)

    return [Value(converted(each), each.present, scale) for each in given]


def _checked(operation: Callable[..., Any], *operands: Any) -> Any:
    """Integers wrap around in TensorFlow, where SQL refuses the row."""
    if operands[0].dtype != tf.int64:
        return operation(*operands)
    size = tf.abs(operation(*(tf.cast(operand, tf.float64) for operand in operands)))
    return asserting(size < 2.0**63, "A derived number overflows.", operation(*operands))


def _present(given: Sequence[Value]) -> Any:
    return functools.reduce(tf.logical_and, (each.present for each in given))


def _holds(value: Value) -> Any:
    return tf.cast(value.values, tf.bool) & value.present


def _not(value: Value) -> Value:
    return Value(~tf.cast(value.values, tf.bool), value.present)


def _all(given: Sequence[Value]) -> Value:
    fails = functools.reduce(tf.logical_or, (_holds(_not(each)) for each in given))
    return Value(~fails, fails | _present(given))


def _compared(kind: str, first: Value, second: Value) -> Value:
    left, right = (each.values for each in _alike([first, second]))
    if left.dtype == tf.string and kind not in ("COMPARE_EQUAL", "COMPARE_NOTEQUAL"):
        raise NoOpError("the order of text")
    left, right = (tf.cast(each, tf.int64) if each.dtype == tf.bool else each for each in (left, right))
    return Value(_COMPARISONS[kind](left, right), first.present & second.present)


def _first(conditions: Sequence[Any], choices: Sequence[Value]) -> Value:
    *others, found = _alike(choices)
    for holds, choice in reversed(list(zip(conditions, others, strict=False))):
        values = tf.where(holds, choice.values, found.values)
        found = Value(values, tf.where(holds, choice.present, found.present), found.scale)
    return found


def _cast(value: Value, type: str) -> Value:
    dtype = value.values.dtype
    if type == "varchar" and dtype in (tf.string, tf.int64, tf.bool) and not value.scale:
        return value if dtype == tf.string else Value(tf.strings.as_string(value.values), value.present)
    if dtype != tf.string and type in _FLOATS:
        return Value(as_float(value, _FLOATS[type]), value.present)
    if dtype != tf.string and type in ("boolean", "bool"):
        return Value(tf.cast(value.values, tf.bool), value.present)
    if dtype == tf.string or type not in _INT_BITS:
        raise NoOpError(f"a cast {'of text ' * (dtype == tf.string)}to {type.upper()}")
    whole = tf.math.rint(value.values) if dtype.is_floating else _rounded("round", value).values
    fits = tf.abs(tf.cast(whole, tf.float64)) < 2.0 ** _INT_BITS[type]
    return Value(tf.where(fits, tf.cast(whole, tf.int64), tf.constant(0, tf.int64)), value.present & fits)


def _rounded(name: str, value: Value) -> Value:
    """To a whole number. A half goes away from zero."""
    x, unit = value.values, 10**value.scale
    if x.dtype.is_floating:
        cut = tf.sign(x) * tf.floor(tf.abs(x))
        away = tf.where(tf.abs(x - cut) >= 0.5, cut + tf.sign(x), cut)
        whole = {"floor": tf.floor(x), "trunc": cut, "round": away}.get(name, tf.math.ceil(x))
    else:
        x = tf.cast(x, tf.int64)
        away = tf.sign(x) * ((tf.abs(x) + unit // 2) // unit)
        cut = tf.sign(x) * (tf.abs(x) // unit)
        whole = {"floor": x // unit, "trunc": cut, "round": away}.get(name, -(-x // unit))
    return Value(whole, value.present)


def _logarithm(x: Any, base: int) -> Any:
    """Exact at the powers of its base, so that floor() of it is right."""
    found = divided(tf.math.log(x), math.log(base))
    nearest = tf.math.rint(found)
    return tf.where(tf.pow(tf.constant(base, tf.float64), nearest) == x, nearest, found)


def _call(name: str, given: list[Value]) -> Value:
    if name == "nullif":
        return given[0]._replace(present=given[0].present & ~_holds(_compared("COMPARE_EQUAL", *given)))
    form = name, len(given)
    if not given or any(each.values.dtype == tf.string for each in given):
        raise NoOpError(f"{name}() of text" if name.isidentifier() else f"the operator {name} on text")
    present, first = _present(given), given[0]
    if form in _OF_DOUBLES:
        found = _OF_DOUBLES[form](*map(as_float, given))
        is_nan = tf.math.is_nan(found)
        return Value(tf.where(is_nan, tf.zeros_like(found), found), present & ~is_nan)
    if form in (("-", 1), ("+", 1), ("abs", 1), ("@", 1)):
        return first._replace(values={"-": tf.negative, "+": tf.identity}.get(name, tf.abs)(first.values))
    if form == ("sign", 1):
        return Value(tf.cast(tf.sign(first.values), tf.int64), present)
    if len(given) == 1 and name in ("floor", "ceil", "ceiling", "trunc", "round"):
        is_integer = first.values.dtype == tf.int64 and not first.scale
        return _cast(first, "double") if is_integer and name[0] in "fc" else _rounded(name, first)
    if form == ("round", 2) and first.values.dtype.is_floating:
        unit = tf.pow(tf.constant(10, tf.float64), as_float(given[1]))
        whole = _rounded(name, Value(as_float(first) * unit, present)).values
        return Value(tf.cast(divided(whole, unit), first.values.dtype), present)
    if name in ("greatest", "least"):
        return functools.reduce(functools.partial(_extreme, name), given)
    if form == ("*", 2) and not any(each.values.dtype.is_floating for each in given):
        factors = (tf.cast(each.values, tf.int64) for each in given)
        return Value(_checked(tf.multiply, *factors), present, first.scale + given[1].scale)
    if len(given) != 2 or name not in ("+", "-", "*", "/", "//", "%", "mod"):
        raise NoOpError(f"{name}()" if name.isidentifier() else f"the operator {name}")
    return _arithmetic(name, *_alike(given))


def _extreme(name: str, first: Value, second: Value) -> Value:
    beats = _compared("COMPARE_GREATERTHAN" if name == "greatest" else "COMPARE_LESSTHAN", second, first)
    return _first([_holds(beats) | ~first.present], [second, first])


def _arithmetic(name: str, left: Value, right: Value) -> Value:
    present = left.present & right.present
    if operation := {"+": tf.add, "-": tf.subtract, "*": tf.multiply}.get(name):
        return Value(_checked(operation, left.values, right.values), present, left.scale)
    is_zero = right.values == 0
    right = right._replace(values=tf.where(is_zero, tf.ones_like(right.values), right.values))
    present &= ~is_zero
    if name in ("%", "mod"):
        return Value(tf.raw_ops.TruncateMod(x=left.values, y=right.values), present, left.scale)
    if name == "//" and left.values.dtype == tf.int64 and not left.scale:
        return Value(tf.truncatediv(left.values, right.values), present)
    dtype = tf.float32 if left.values.dtype == tf.float32 else tf.float64
    return Value(divided(as_float(left, dtype), as_float(right, dtype)), present)
