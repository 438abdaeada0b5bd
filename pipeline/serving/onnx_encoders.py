"""Put a model's encoders in front of its ONNX graph, so that it takes raw columns and needs nothing else to run.

Each encoder here mirrors one of `data/fields/encode.py`, and an export holds their scores against each other.
"""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fieldcut import FieldcutError, Problems
from fieldcut.pipeline.data.fields.encode import (
    FIRST_HOUR,
    FIRST_WEEKDAY,
    NO_ID,
    VECTOR_LIMIT,
    WEEKDAY_OF_1970,
    knot_scale,
    raw_bags,
    raw_vectors,
    without_nulls,
)
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.fields.times import DAY, as_seconds
from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID, NULL_ID
from fieldcut.pipeline.data.sources.values import GAPS, NULL_MARKERS, Array, as_numbers, as_text, without_gaps
from fieldcut.pipeline.serving.onnx_model import padded

_INNER, _OWN = "fieldcut/model/", "fieldcut/encoder/"
_NUMBER = r"[-+]?(\d{1,200}\.?\d*|\.\d+)"
# They share one protobuf message of 2 GiB with up to half as much of weights.
_MOST_VOCABULARY_BYTES = 2**29
Bag = tuple[str, str]


def check_expressible(schema: Schema) -> None:
    def check(name: str) -> None:
        if schema.table_of[name].ids == "hash":
            raise FieldcutError(
                f"'{name}' is hashed, which ONNX cannot express. Train it without buckets, or use formats=[onnx]."
            )
        if name == "score" or schema.fields[name].weights == "score":
            raise FieldcutError("'score' is the name of the output. Rename the column, or use formats=[onnx].")

    Problems.each(check, schema.fields)
    sizes = {
        name: schema.vocabularies[own.name].entries.nbytes
        for name, own in schema.table_of.items()
        if own.ids == "vocabulary"
    }
    if sum(sizes.values()) > _MOST_VOCABULARY_BYTES:
        raise FieldcutError(
            f"The vocabularies, of which '{max(sizes, key=sizes.__getitem__)}' has the largest, take over 512 MiB. "
            "Lower data.max_vocabulary, or use formats=[onnx]."
        )


def add_encoders(path: Path, schema: Schema) -> None:
    """Add the encoders to the file that `save_onnx` wrote. Weights in a second file stay there."""
    import onnx

    model = onnx.compose.add_prefix(onnx.load(path, load_external_data=False), _INNER, inplace=True)
    graph, encoders = model.graph, _Encoders(schema)
    for name in schema.fields:
        for part, value in zip(("ids", "weights"), encoders.bag(name), strict=True):
            encoders.nodes.append(onnx.helper.make_node("Identity", [value], [f"{_INNER}{name}.{part}"]))
    nodes = [*encoders.nodes, *graph.node, onnx.helper.make_node("Identity", [graph.output[0].name], ["score"])]
    graph.output[0].name = "score"
    for field, entries in (("node", nodes), ("input", encoders.inputs.values()), ("value_info", ())):
        graph.ClearField(field)
        getattr(graph, field).extend(entries)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 4))
    path.write_bytes(model.SerializeToString())


def weights_input(name: str, schema: Schema) -> str | None:
    """The name of the input for a list's weights, if it has any.

    A map holds its own weights, so they have no column to be named after.
    """
    column = schema.fields[name].weights
    return f"{name}.weights" if column == name else column


class _Encoders:
    """A graph under construction. Its methods take and give the names of values. A bag is ids and their weights."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._numbers = schema, itertools.count()
        self.nodes: list[Any] = []
        self.inputs: dict[str, Any] = {}

    def bag(self, name: str) -> Bag:
        spec, table = self._schema.fields[name], self._schema.table_of[name]
        if spec.kind == "multi":
            return self._list(name)
        if spec.kind == "vector":
            return self._vector(name)
        if spec.kind == "time":
            return self._time(self._column(self._input(name, np.float64)))
        if self._schema.blends(name):
            position = self._position(self._number(name), name)
            lower = self._op("Min", self._op("Floor", position), np.float32(table.num_embeddings - 2))
            above = self._op("Sub", position, lower)
            ids = self._op("Add", self._cast(lower, np.int64), np.array([0, 1]))
            return ids, self._op("Concat", self._op("Sub", np.float32(1), above), above, axis=1)
        if spec.kind == "numeric":
            number = self._number(name)
            ids = self._looked_up(self._op("Clip", number, np.float64(-(2**53)), np.float64(2**53)), name)
            ids = self._op("Where", self._op("IsNaN", number), np.int64(NULL_ID), ids)
        else:
            values = self._column(self._input(name, np.int64 if table.ids == "given" else object))
            ids = values if table.ids == "given" else self._looked_up(values, name)
            number = self._parsed(values, ids) if table.knots else ""
        if table.knots:
            ids = self._op("Concat", self._cast(self._op("Round", self._position(number, name)), np.int64), ids, axis=1)
        return self._present(ids)

    def _list(self, name: str) -> Bag:
        spec, is_given = self._schema.fields[name], self._schema.table_of[name].ids == "given"
        values = self._input(name, np.int64 if is_given else object, f"{name}.length")
        if is_given:
            ids, weights = self._present(values)
        else:
            ids = self._looked_up(values, name)
            weights = self._cast(self._label(values, np.array([""], object), np.array([0]), 1), np.float32)
        if spec.max_length:
            from_the_end = self._op("CumSum", weights, np.int64(1), reverse=1)
            is_kept = self._op("LessOrEqual", from_the_end, np.float32(spec.max_length))
            weights = self._op("Mul", weights, self._cast(is_kept, np.float32))
        if spec.pooling == "mean":
            weights = self._op(
                "Div", weights, self._op("Max", self._op("ReduceSum", weights, np.array([1])), np.float32(1))
            )
        if column := weights_input(name, self._schema):
            weights = self._op(
                "Mul", weights, self._cast(self._input(column, np.float64, f"{name}.length"), np.float32)
            )
        return ids, weights

    def _vector(self, name: str) -> Bag:
        mean, scale = (np.array(each) for each in (self._schema.fields[name].mean, self._schema.fields[name].scale))
        values = self._input(name, np.float64, len(mean))
        standard = self._op("Div", self._op("Sub", values, mean), scale)
        known = self._op("Where", self._op("IsNaN", standard), np.float64(0), standard)
        weights = self._op(
            "Div", self._op("Clip", known, np.float64(-VECTOR_LIMIT), np.float64(VECTOR_LIMIT)), np.sqrt(len(mean))
        )
        return self._op("Expand", np.arange(len(mean))[None], self._op("Shape", values)), self._cast(
            weights, np.float32
        )

    def _time(self, seconds: str) -> Bag:
        is_known = self._op("Less", self._op("Abs", seconds), np.float64(np.inf))
        periods = self._op("Div", self._op("Where", is_known, seconds, np.float64(0)), np.array([3600.0, DAY]))
        counted = self._op("Add", self._cast(self._op("Floor", periods), np.int64), np.array([0, WEEKDAY_OF_1970]))
        ids = self._op("Add", self._op("Mod", counted, np.array([24, 7])), np.array([FIRST_HOUR, FIRST_WEEKDAY]))
        return self._present(self._op("Where", is_known, ids, np.array([NULL_ID, NO_ID])))

    def _number(self, name: str) -> str:
        return self._column(self._input(name, np.float64))

    def _parsed(self, text: str, ids: str) -> str:
        """NaN for a word, or for a null."""
        is_number = self._op(
            "And", self._op("RegexFullMatch", text, pattern=_NUMBER), self._op("Greater", ids, np.int64(NULL_ID))
        )
        return self._cast(self._op("Where", is_number, text, np.array("nan", object)), np.float64)

    def _position(self, number: str, name: str) -> str:
        """1, and a share of each gap between knots. ONNX's own asinh has only single precision."""
        knots, size = knot_scale(self._schema.fields[name]), self._op("Abs", number)
        root = self._op("Sqrt", self._op("Add", self._op("Mul", size, size), np.float64(1)))
        scaled = self._op("Mul", self._op("Sign", number), self._op("Log", self._op("Add", size, root)))
        shares = self._op("Div", self._op("Sub", scaled, knots), np.diff(knots, append=knots[-1] + 1).clip(1e-300))
        passed = self._op("Mul", self._op("Clip", shares, np.float64(0), np.float64(1)), 1.0 * (knots < knots[-1]))
        position = self._op("Add", self._op("ReduceSum", passed, np.array([1])), np.float64(1))
        return self._cast(self._op("Where", self._op("IsNaN", number), np.float64(NULL_ID), position), np.float32)

    def _looked_up(self, values: str, name: str) -> str:
        spec, table = self._schema.fields[name], self._schema.table_of[name]
        vocabulary = self._schema.vocabularies[table.name]
        if spec.kind == "numeric":
            keys = np.r_[as_numbers(vocabulary.entries["value"], strict=False), -(2.0**54)]
            return self._label(values, keys, FIRST_ID + table.knots + np.arange(len(keys)), table.unseen_id)
        gaps = [form(word) for word in (*GAPS, *NULL_MARKERS) for form in (str, str.upper, str.title)]
        known = dict.fromkeys(gaps, NULL_ID) | {
            text: own + table.knots * (own != NULL_ID) for text, own in vocabulary.by_text(len(vocabulary)).items()
        }
        known |= dict.fromkeys(["", *(spec.nulls or ())], NULL_ID)
        return self._label(values, np.array(list(known), object), np.array(list(known.values())), table.unseen_id)

    def _label(self, values: str, keys: Array, labels: Array, otherwise: int) -> str:
        from onnx.numpy_helper import from_array

        tensors = {"keys_tensor": keys, "values_tensor": labels, "default_tensor": np.array([otherwise])}
        return self._op(
            "LabelEncoder", values, domain="ai.onnx.ml", **{key: from_array(x) for key, x in tensors.items()}
        )

    def _present(self, ids: str) -> Bag:
        """Given ids as a bag. A negative id is none."""
        return self._op("Max", ids, np.int64(0)), self._cast(self._op("GreaterOrEqual", ids, np.int64(0)), np.float32)

    def _input(self, name: str, kind: Any, *lengths: str | int) -> str:
        from onnx.helper import make_tensor_value_info, np_dtype_to_tensor_dtype

        self.inputs[name] = make_tensor_value_info(name, np_dtype_to_tensor_dtype(np.dtype(kind)), ["rows", *lengths])
        return name

    def _column(self, values: str) -> str:
        return self._op("Unsqueeze", values, np.array([1]))

    def _cast(self, values: str, kind: Any) -> str:
        from onnx.helper import np_dtype_to_tensor_dtype

        return self._op("Cast", values, to=np_dtype_to_tensor_dtype(np.dtype(kind)))

    def _op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Add an operator, and return its output's name. An input is a name, or a NumPy value."""
        from onnx import helper, numpy_helper

        names = [
            own if type(own) is str else self._op("Constant", value=numpy_helper.from_array(np.asarray(own)))
            for own in inputs
        ]
        self.nodes.append(helper.make_node(kind, names, [output := f"{_OWN}{next(self._numbers)}"], **attributes))
        return output


def raw_inputs(rows: pa.Table, schema: Schema) -> dict[str, Array]:
    """The columns in the types that the manual asks of a server."""
    inputs: dict[str, Array] = {}
    for name, spec in schema.fields.items():
        is_given, column = schema.table_of[name].ids == "given", rows[name]
        if spec.kind == "multi":
            lengths, items, weights = raw_bags(name, spec, rows)
            inputs[name] = padded(lengths, _as_ids(items, is_given, "\\N"), NO_ID if is_given else "")
            if weights is not None:
                inputs[str(weights_input(name, schema))] = padded(lengths, weights, 0.0)
        elif spec.kind == "vector":
            present, vectors = raw_vectors(column, spec.delimiter, len(spec.mean or ()))
            inputs[name] = np.full((len(rows), vectors.shape[1]), np.nan)
            inputs[name][present] = vectors
        elif spec.kind == "categorical":
            inputs[name] = _as_ids(without_nulls(column, spec.nulls) if is_given else column, is_given, "")
        else:
            inputs[name] = as_seconds(without_nulls(column, spec.nulls), spec.format)
    return inputs


def _as_ids(values: Any, is_given: bool, null: str) -> Array:
    if is_given:
        return without_gaps(as_text(values)).cast(pa.int64()).fill_null(NO_ID).to_numpy()
    return as_text(values, ()).fill_null(null).to_numpy(zero_copy_only=False)
