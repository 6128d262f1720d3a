"""A preprocessor as a `tf.Module` of plain TensorFlow ops."""

import functools
import itertools
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import tensorflow as tf

from shardwright.errors import UsageError
from shardwright.reading.dataset import Columns, Sizes, choose_keys
from shardwright.reading.serving.graph_sql import NoOpError, Value, as_float, asserting, divided, translate
from shardwright.reading.serving.stages import (
    RESPELLINGS,
    ReadRequests,
    gaps_of,
    is_narrow,
)
from shardwright.reading.tensors import sizes_by_key
from shardwright.schema.cells.numbers import MARKERS
from shardwright.schema.conform.casts import typed_default
from shardwright.schema.model import TEMPORAL, UUID, Feature
from shardwright.steps.fetch import Fetch
from shardwright.steps.fitted.fittable import Encoding
from shardwright.steps.fitted.stored_fit import Content
from shardwright.steps.fitted.tokens import FIRST_ID, UNKNOWN_ID, from_lines
from shardwright.steps.patterns import is_picked, spelled_as
from shardwright.steps.rowwise import Deriving
from shardwright.steps.sql import syntax
from shardwright.steps.sql.expression import SqlExpression
from shardwright.steps.stage import Stage
from shardwright.table import VARIABLE

_TAKEN = {"float32": tf.float64, "float64": tf.float64, "bool": tf.bool}
_TAKEN |= dict.fromkeys(("int64", *TEMPORAL), tf.int64)
_TAKEN |= dict.fromkeys(("string", "bytes", "label"), tf.string)
_PER_DAY = {"date": 1, "timestamp": 86_400 * 10**6}
_MOST_MIXED = 3  # Each more column doubles the traces.
_LARGEST = float(np.finfo(np.float32).max)


def module_of(stages: Sequence[Stage], columns: Columns, model: Any, pad: Sizes, int64: Columns) -> Any:
    graph = _Graph(stages, [columns] if isinstance(columns, str) else columns, model, pad)
    module: Any = _Preprocessor(name="preprocessor")
    module.input_signature = _signature(graph.inputs, {})
    module.__call__ = tf.function(graph.run, autograph=False)
    whole = {f.source: f for f in graph.inputs if _TAKEN[f.type] in (tf.int64, tf.bool) and not f.shape}
    exact = choose_keys(int64, whole) if int64 else ()
    with_gaps = {feature: tf.float64 for name, feature in whole.items() if name not in exact}
    module.serve = _with_named_inputs(graph.run, _signature(graph.inputs, with_gaps))
    # A SavedModel takes only what was traced: floats of either width, and integers as floats with gaps.
    for inputs in (graph.inputs, [f for f in stages[0].schema.features if _is_taken(f)]):
        numbers = [f for f in inputs if f.type in ("int64", "bool") and not f.shape]
        sizes = range(len(numbers) + 1) if len(numbers) <= _MOST_MIXED else (0, len(numbers))
        mixes = [mix for size in sizes for mix in itertools.combinations(numbers, size)]
        for mix in (*mixes, [f for f in numbers if f.type == "int64"]):
            module.__call__.get_concrete_function(_signature(inputs, dict.fromkeys(mix, tf.float64)))
        narrow = {f: tf.float32 for f in inputs if f.type == "float32"}
        module.__call__.get_concrete_function(_signature(inputs, narrow))
    module.tables, module.model = list(graph.tables.values()), model  # Or a SavedModel would lack them.
    return module


def _with_named_inputs(run: Callable[[Any], Any], signature: Mapping[str, Any]) -> Any:
    """The serving signature. It can name only plain tensors, so a ragged one comes as its two parts."""
    specs, taken = {}, set(keyword.kwlist)

    def argument(name: str) -> str:
        """TensorFlow needs distinct Python names, in ASCII."""
        name = re.sub(r"\W", "_", name.encode("ascii", "backslashreplace").decode())
        name = name if name[:1].isalpha() else f"x{name}"
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    for name, spec in sorted(signature.items(), key=lambda each: not each[0].isidentifier()):
        if isinstance(spec, tf.RaggedTensorSpec):
            values = tf.TensorSpec([None], spec.dtype, argument(f"{name}_values"))
            specs[name] = [values, tf.TensorSpec([None], tf.int64, argument(f"{name}_row_lengths"))]
        else:
            specs[name] = [tf.TensorSpec.from_spec(spec, argument(name))]

    def serve(inputs: Mapping[str, Any]) -> Any:
        ragged = tf.RaggedTensor.from_row_lengths
        return run({name: ragged(*parts) if len(parts) > 1 else parts[0] for name, parts in inputs.items()})

    return tf.function(serve, [specs], autograph=False)


class _Preprocessor(tf.Module):  # type: ignore[misc]
    """Its traced function is an attribute, which is all that a SavedModel keeps of it."""

    def __call__(self, inputs: Mapping[str, Any]) -> Any:
        return vars(self)["__call__"](dict(inputs))


def _is_taken(feature: Feature) -> bool:
    return feature.type in _TAKEN and len(feature.shape) < 2 and feature.weight_separator is None


def _signature(features: Sequence[Feature], changed: Mapping[Feature, Any]) -> dict[str, Any]:
    """`changed` has other types to take."""
    specs = {}
    for f in features:
        dtype = changed.get(f, _TAKEN[f.type])
        spec = tf.RaggedTensorSpec if f.shape == (VARIABLE,) else tf.TensorSpec
        specs[f.source] = spec([None, *(None if size == VARIABLE else size for size in f.shape)], dtype)
    return specs


class _Graph:
    def __init__(self, stages: Sequence[Stage], columns: Columns, model: Any, pad: Sizes) -> None:
        self._stages, self._features = stages, [{f.name: f for f in each.schema.features} for each in stages]
        made = self._features[-1]
        self._reading, self._model = cast(ReadRequests, stages[0].operator), model
        self._model_keys = getattr(model, "input", {})  # A Keras model that is made of `Input`s names them.
        if not isinstance(self._model_keys, Mapping):
            raise UsageError("to_tensorflow: the model must take a dict of columns, as a batch has them.")
        named = [key if key in made else key.rpartition("/")[0] or key for key in self._model_keys]
        self._outputs = [made[name] for name in choose_keys(named or columns, made)]
        lists = [feature.name for feature in self._outputs if feature.shape == (VARIABLE,)]
        self._widths = sizes_by_key("pad", pad, lists, "list columns")
        if model is not None and (ragged := [name for name in lists if name not in self._widths]):
            raise UsageError(f"to_tensorflow: the model takes the list {ragged[0]!r}, so give its pad.")
        self.tables: dict[Any, Any] = {}
        self._used: set[str] = set()
        # A trial with no inputs shows which of them the outputs are made of.
        tf.function(self._columns, autograph=False).get_concrete_function({}, tf.TensorSpec([1], tf.int32))
        self.inputs = [feature for feature in stages[0].schema.features if feature.name in self._used]
        self._changed = tf.function(self._change, autograph=False)

    def run(self, inputs: Mapping[str, Any]) -> Any:
        given = dict(inputs)
        for name in (name for name in inputs if isinstance(inputs[name], tf.SparseTensor)):
            given[name] = tf.RaggedTensor.from_sparse(inputs[name])
        first = next(iter(given.values()))
        count = first.nrows(tf.int32) if isinstance(first, tf.RaggedTensor) else tf.shape(first)[0]
        rows = tf.reshape(count, [1])
        read = {f.name: self._read(f, given.get(f.source), rows)[:2] for f in self.inputs}
        return self._changed(read, rows)

    def _change(self, read: Mapping[str, tuple[Any, Any]], rows: Any) -> Any:
        made = {}
        for feature, (values, present) in zip(self._outputs, self._columns(read, rows), strict=True):
            if feature.type == "float32" and values.dtype == tf.float64:
                values = _flat(functools.partial(_as_float32, feature), values)
            elif values.dtype != tf.string:
                values = tf.cast(values, feature.fields()[0].dtype)
            filler = tf.constant("" if values.dtype == tf.string else feature.pad_value or 0, values.dtype)
            made[feature.name] = values if feature.shape else tf.where(present, values, filler)
            made[f"{feature.name}/present"] = present
            if width := self._widths.get(feature.name):
                problem = f"{feature.name!r} has more values than the {width:,} that pad gives."
                made[f"{feature.name}/lengths"] = lengths = values.row_lengths()
                padded = values.to_tensor(filler, shape=[None, width])
                made[feature.name] = asserting(lengths <= width, problem, padded)
        if self._model is None:
            return made
        return self._model({key: made[key] for key in self._model_keys or made})

    def _columns(self, read: Mapping[str, tuple[Any, Any]], rows: Any) -> list[tuple[Any, Any]]:
        """The values of each output, and where they are present."""

        @functools.cache
        def column(name: str, at: int) -> Value:
            """As the stage at that place leaves it."""
            if at == 0:
                feature = self._features[0].get(name)
                if feature is None or not _is_taken(feature):
                    kind = feature.type if feature and feature.type not in _TAKEN else "weighted or nested"
                    raise NoOpError(f"the {kind} column {name!r}")
                self._used.add(name)
                return Value(*read[name]) if name in read else self._read(feature, None, rows)
            operator, step, had = self._stages[at].operator, self._stages[at].step, self._features[at - 1]
            if isinstance(operator, Encoding) and name in operator.keys:
                return self._encoded(operator, had[name], column(name, at - 1))
            for feature, expression in operator.expressions if isinstance(operator, Deriving) else ():
                if feature.name == name:
                    given = {each: column(each, at - 1 if each in had else at) for each in expression.inputs}
                    return _evaluated(feature, expression, given, rows)
            if not isinstance(operator, Encoding | Deriving | Fetch):
                if step is None:
                    raise NoOpError("the job's map or a second schema")
                if step.effects.is_own or name not in had or is_picked(name, step.effects.changes):
                    raise NoOpError(f"the step {step.name}")
            return column(name, at - 1)

        made = []
        for feature in self._outputs:
            try:
                made.append(column(feature.name, len(self._stages) - 1)[:2])
            except NoOpError as error:
                raise UsageError(
                    f"to_tensorflow: {feature.name!r} needs {error}, which has no plain TensorFlow ops here. "
                    "To leave it out, name the others, as in to_tensorflow(columns=[...])."
                ) from None
        return made

    def _encoded(self, step: Encoding, feature: Feature, value: Value) -> Value:
        (values, present), figures, name = value[:2], step.fit.columns[feature.name], step.owner.name
        if name in ("vocabulary", "hash"):
            values = values if values.dtype == tf.string else _flat(tf.strings.as_string, values)
        elif feature in step.floats:
            usable = tf.math.is_finite if name == "standardize" else lambda x: ~tf.math.is_nan(x)
            if feature.shape:
                values = _with_usable_items(values, usable, feature)
            else:
                present &= usable(values)
        if name == "vocabulary":
            return Value(_flat(self._table(step.fit.contents[figures["file"]]).lookup, values), present)
        change = {"hash": _hashed, "standardize": _scaled, "bucketize": _bucketed}[name]
        return Value(_flat(functools.partial(change, figures), values), present)

    def _table(self, tokens: Content | tuple[str, ...]) -> Any:
        """Gives ids, as a vocabulary does, to the tokens in a file or to a label's names."""
        if tokens not in self.tables:
            keys = from_lines(tokens.read()).to_pylist() if isinstance(tokens, Content) else tokens
            with tf.init_scope():  # It outlasts the trace that first asks for it.
                ids = tf.constant(np.arange(len(keys)) + FIRST_ID if keys else [UNKNOWN_ID], tf.int64)
                filling = tf.lookup.KeyValueTensorInitializer(tf.constant(keys or [""], tf.string), ids)
                self.tables[tokens] = tf.lookup.StaticHashTable(filling, UNKNOWN_ID)
        return self.tables[tokens]

    def _read(self, feature: Feature, given: Any, rows: Any) -> Value:
        """As `ReadRequests` does. A single value is also missing as an empty row of a ragged tensor."""
        present, dtype = tf.fill(rows, given is not None), _TAKEN[feature.type]
        if given is None and feature.shape and feature.default is not None:
            default = tf.constant(typed_default(feature).to_pylist(), tf.int64 if feature.names else dtype)
            return Value(tf.RaggedTensor.from_tensor(tf.repeat(default, rows[0], 0)), ~present)
        if given is None:
            given = tf.RaggedTensor.from_row_lengths(tf.zeros([0], dtype), tf.zeros(rows, tf.int64))
        rules = self._reading.rules.of(feature.source)
        if rules.spelling in RESPELLINGS and given.dtype == tf.string:
            given = _flat(functools.partial(_respelled, rules.spelling), given)
        if feature.shape:
            if VARIABLE in feature.shape and not isinstance(given, tf.RaggedTensor):
                given = tf.RaggedTensor.from_tensor(given)
            lists = _flat(lambda items: self._typed(feature, items, tf.fill(tf.shape(items), True)), given)
            return Value(lists, present)
        if isinstance(given, tf.RaggedTensor):
            present, given = given.row_lengths() > 0, given.to_tensor(shape=[None, 1])
        given = tf.reshape(given, [-1])
        if (is_text := given.dtype == tf.string) and rules.trims:
            given = tf.strings.regex_replace(given, r"^[ \t]+|[ \t]+$", "")
        if gaps := [gap for gap in gaps_of(rules) if isinstance(gap, str) == is_text]:
            present &= ~_is_in(given if is_text else tf.cast(given, tf.float64), gaps)
        if is_text and feature.type not in ("string", "bytes"):
            given = tf.strings.strip(given)
            markers = {"", "nan", "nat", *MARKERS} - {name.lower() for name in feature.names}
            present &= ~_is_in(tf.strings.lower(given), sorted(markers))
        if given.dtype.is_floating and not (self._reading.target.is_literal and dtype.is_floating):
            present &= ~tf.math.is_nan(given)
        given = given if is_text else tf.where(present, given, tf.zeros_like(given))
        values = self._typed(feature, given, present)
        if feature.default is None:
            return Value(values, present)
        default = typed_default(feature)
        if feature.type in TEMPORAL:
            default = default.view("int32" if feature.type == "date" else "int64")
        filled = tf.where(present, values, tf.constant(default[0].as_py(), values.dtype))
        return Value(filled, tf.fill(rows, True))

    def _typed(self, feature: Feature, given: Any, present: Any) -> Any:
        dtype, is_text = _TAKEN[feature.type], given.dtype == tf.string
        style = self._reading.rules.of(feature.source).cells
        if names := feature.names:
            if is_text or any(name.removeprefix("-").isdecimal() for name in names):
                found = self._table(names).lookup(given if is_text else tf.as_string(given)) - FIRST_ID
            else:
                found = tf.cast(given, tf.int64)
            known = ~present | ((found >= 0) & (found < len(names)))
            problem = f"{feature.name!r} holds what is none of the label's names."
            return asserting(known, problem, tf.maximum(found, 0))
        if feature.meaning == UUID and is_text:
            problem = f"Give {feature.source!r} as its 16 bytes, such as uuid.UUID(text).bytes."
            return asserting(~present | (tf.strings.length(given) == 16), problem, given)
        if dtype == tf.string:
            return given if is_text else tf.strings.as_string(tf.cast(given, tf.int64))
        if is_text:
            if (style and style.decimal != ".") or feature.type in (*TEMPORAL, "bool"):
                raise UsageError(f"to_tensorflow: give {feature.source!r} as {dtype.name}, and not as text.")
            given = tf.strings.to_number(tf.where(present, given, "0"), dtype)
        if given.dtype.is_floating and not dtype.is_floating:
            is_whole = ~present | (given == tf.floor(given))
            given = asserting(is_whole, f"{feature.name!r} must be whole.", given)
            problem = f"{feature.name!r} is too large for a float. Name it in to_tensorflow(int64=[...])."
            given = asserting(tf.abs(given) < 2.0**53, problem, given)
        if feature.type == "float32":
            rounded = _as_float32(feature, given := tf.cast(given, dtype))
            given = rounded if is_narrow(feature) else given
        return tf.cast(given, dtype)


def _respelled(kind: str, texts: Any) -> Any:
    usual = tf.strings.regex_replace(texts, *RESPELLINGS[kind])
    is_uuid = kind == "uuid" and tf.strings.regex_full_match(texts, RESPELLINGS[kind][0])
    return tf.where(is_uuid, tf.strings.lower(usual), usual)


def _as_float32(feature: Feature, doubles: Any) -> Any:
    rounded = tf.cast(doubles, tf.float32)
    fits = tf.math.is_inf(rounded) == tf.math.is_inf(doubles)
    return asserting(fits, f"{feature.name!r} is too large for float32.", rounded)


def _evaluated(feature: Feature, expression: SqlExpression, columns: Mapping[str, Value], rows: Any) -> Value:
    tree = syntax.parse_sql(expression.text)
    try:
        if expression.operands:
            raise NoOpError("the value that a text spells (declare the column's type)")
        sources = {n: expression.inputs[str(spelled_as(n, expression.inputs))] for n in syntax.names_in(tree)}
        found = translate(tree, {name: _operand(f, columns[f.name]) for name, f in sources.items()}, rows)
    except NoOpError as error:
        raise NoOpError(f"{error} in {expression.text!r}") from None
    if feature.type not in ("float32", "float64"):
        return Value(tf.cast(found.values, _TAKEN[feature.type]), found.present)
    return Value(values := as_float(found), found.present & ~tf.math.is_nan(values))


def _operand(feature: Feature, value: Value) -> Value:
    """A column as SQL sees it."""
    if feature.shape or feature.type in {*TEMPORAL} - _PER_DAY.keys():
        raise NoOpError(f"the {'list' if feature.shape else feature.type} {feature.name!r}")
    values, meaning, scale = value.values, feature.meaning, 0
    if feature.names:
        values = tf.gather(feature.names, values)
    elif is_narrow(feature) and feature.type == "float32":
        values = tf.cast(values, tf.float32)
    elif meaning and meaning.type == "decimal":
        if (scale := meaning.scale) > 9:
            raise NoOpError(f"the {scale} decimal places of {feature.name!r}")
        values = tf.cast(tf.math.rint(values * 10.0**scale), tf.int64)
    return Value(values, value.present, scale, per_day=_PER_DAY.get(feature.type, 0))


def _flat(change: Callable[[Any], Any], values: Any) -> Any:
    """Applies a change to the scalars of single values, of lists of one length, or of ragged ones."""
    if isinstance(values, tf.RaggedTensor):
        return values.with_flat_values(change(values.flat_values))
    return tf.reshape(change(tf.reshape(values, [-1])), tf.shape(values))


def _is_in(values: Any, choices: Sequence[Any]) -> Any:
    return tf.reduce_any(values[:, None] == tf.constant(choices, values.dtype), axis=1)


def _with_usable_items(lists: Any, usable: Callable[[Any], Any], feature: Feature) -> Any:
    if feature.drop_null_items and isinstance(lists, tf.RaggedTensor):
        return tf.ragged.boolean_mask(lists, _flat(usable, lists))
    if feature.item_default is not None:
        filler = tf.constant(typed_default(feature, "item_default")[0].as_py(), tf.float64)
        return _flat(lambda items: tf.where(usable(items), items, filler), lists)
    problem = f"{feature.name!r} holds NaN or infinity."
    return _flat(lambda items: asserting(usable(items), problem, items), lists)


def _scaled(figures: Mapping[str, Any], values: Any) -> Any:
    values = tf.cast(values, tf.float64)
    values = tf.sign(values) * tf.math.log1p(tf.abs(values)) if figures["log"] else values
    scaled = divided(values - tf.constant(figures["mean"], tf.float64), figures["deviation"] or 1.0)
    return tf.clip_by_value(scaled, -_LARGEST, _LARGEST)


def _bucketed(figures: Mapping[str, Any], values: Any) -> Any:
    boundaries = tf.constant(figures["boundaries"], tf.float64)
    return tf.searchsorted(boundaries, tf.cast(values, tf.float64), "right", tf.int64)


def _hashed(figures: Mapping[str, Any], tokens: Any) -> Any:
    """TensorFlow has no op for CRC-32C, so it is worked out a byte at a time, for all tokens at once."""
    table = np.arange(256, dtype=np.uint64)
    for _ in range(8):
        table = table >> 1 ^ (table & 1) * 0x82F63B78
    lengths, ones = tf.strings.length(tokens), tf.constant(0xFFFFFFFF, tf.uint64)
    longest = tf.maximum(tf.reduce_max(lengths), 1)
    data = tf.io.decode_raw(tokens, tf.uint8, fixed_length=longest)

    def next_byte(crcs: Any, at: Any) -> Any:
        places = tf.cast((crcs ^ tf.cast(data[:, at], tf.uint64)) % 256, tf.int32)
        updated = tf.gather(table, places) ^ crcs // 256
        return tf.ensure_shape(tf.where(at < lengths, updated, crcs), crcs.shape)

    crcs = tf.foldl(next_byte, tf.range(longest), tf.fill(tf.shape(tokens), ones)) ^ ones
    masked = (crcs // 2**15 | crcs * 2**17) + 0xA282EAD8 & ones
    return tf.cast((masked * 0x9E3779B1 & ones) * figures["buckets"] // 2**32, tf.int64)
