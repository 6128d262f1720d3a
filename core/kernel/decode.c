/* Decodes Examples and surveys their keys, from bytes that are not trusted.
 *
 * Only the regular encoding is decoded here: each key once, numbers packed, no unknown fields. For
 * anything else, damaged or merely unusual, a function returns None, and protobuf gives the verdict. */
#include "names.h"
#include "wire.h"

/* ---- The plan: which keys to decode, and as what ---- */

enum { AS_INT64, AS_FLOAT32, AS_FLOAT64, AS_STRING, AS_BYTES }; /* As in decode.py. */
enum { SCALAR = -2, VARIABLE = -1 };

typedef struct {
    Name name;
    PyObject *key, *flag; /* In a row, the key `flag` is set to True beside the value, unless it is None. */
    Py_ssize_t length;    /* SCALAR, VARIABLE or a fixed length. */
    int dtype;
} Field;

/* A plan is a capsule of the Names of its fields. Its context is their description, which owns their keys. */
static const char PLAN[] = "shardwright.decode_plan";

static void free_plan(PyObject *capsule) {
    MEMORY Names *plan = PyCapsule_GetPointer(capsule, PLAN);
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
    free_names(plan);
}

EXPORTED(decode_plan, description) {
    if (PyTuple_Size(description) < 0) return NULL;
    Names *plan = calloc(1, sizeof *plan);
    REFERENCE *capsule = plan ? PyCapsule_New(plan, PLAN, free_plan) : NULL;
    if (!capsule) return free(plan), PyErr_NoMemory();
    PyCapsule_SetContext(capsule, Py_NewRef(description));
    for (Py_ssize_t i = 0, size; i < PyTuple_Size(description); i++) {
        PyObject *given = PyTuple_GetItem(description, i);
        Field read, *field;
        if (!PyArg_ParseTuple(given, "UinO", &read.key, &read.dtype, &read.length, &read.flag)) return NULL;
        const char *key = PyUnicode_AsUTF8AndSize(read.key, &size);
        if (!key) return NULL;
        if (!(field = add_name(plan, NULL, span_at(key, size), sizeof *field))) return PyErr_NoMemory();
        read.name = field->name, *field = read;
    }
    return Py_NewRef(capsule);
}

/* Takes one entry of the feature map. `field` is NULL for a key that is not wanted. `values` holds packed
 * numbers, or the fields of a BytesList. A gap, as TFX writes it, has no kind or lacks a due value. */
static inline bool take_feature(Span *features, const Names *plan, const Field **field, Span *values,
                                bool *is_gap) {
    Span key;
    if (!take_entry(features, &key, values)) return false;
    if (!(*field = find_name(plan, NULL, key, features->end))) return true;
    if ((*is_gap = values->at == values->end)) return true;
    int dtype = (*field)->dtype;
    uint8_t tag = dtype == AS_INT64 ? INT64_LIST : dtype == AS_FLOAT32 ? FLOAT_LIST : BYTES_LIST;
    if (!unwrap(values, tag)) return false;
    *is_gap = values->at == values->end && (*field)->length != VARIABLE && (*field)->length != 0;
    return dtype >= AS_STRING || unwrap(values, TAG_FIRST);
}

static inline size_t width_of(const Field *field) { return field->dtype == AS_FLOAT32 ? 4 : 8; }

static inline bool has_right_length(const Field *field, size_t count) {
    return field->length == VARIABLE || count == (field->length == SCALAR ? 1 : (size_t)field->length);
}

/* ---- Many records, as columns ---- */

/* A scalar has one value for each row, with zero or no bytes in a gap. Both kinds of offset are gathered
 * as sizes, and summed at the end. */
typedef struct {
    Buffer present, row_offsets, values, value_offsets;
} Column;

static bool start_column(Column *column, const Field *field, size_t rows) {
    bool scalar = field->length == SCALAR, numbers = field->dtype < AS_STRING;
    return pad(&column->present, rows) && pad(&column->row_offsets, scalar ? 0 : 8 * (rows + 1)) &&
           pad(&column->values, scalar && numbers ? width_of(field) * rows : 0) &&
           pad(&column->value_offsets, numbers ? 0 : 8 * (scalar ? rows + 1 : 1));
}

static inline bool add_scalar(Column *column, const Field *field, size_t row, Span in) {
    if (field->dtype >= AS_STRING) {
        Span value;
        if (!take_field(&in, TAG_FIRST, &value) || in.at != in.end) return false;
        store64(column->value_offsets.data + 8 * (row + 1), span_size(value));
        return append(&column->values, value.at, span_size(value));
    }
    if (field->dtype == AS_INT64) {
        uint64_t value;
        if (!take_varint(&in, 10, &value)) return false;
        store64(column->values.data + 8 * row, value);
        return in.at == in.end;
    }
    if (span_size(in) != width_of(field)) return false;
    if (field->dtype == AS_FLOAT32) store32(column->values.data + 4 * row, load32(in.at));
    if (field->dtype == AS_FLOAT64) store64(column->values.data + 8 * row, load64(in.at));
    return true;
}

static bool add_list(Column *column, const Field *field, size_t row, Span in) {
    size_t count = 0;
    if (field->dtype >= AS_STRING) {
        for (Span value; in.at < in.end; count++) {
            if (!take_field(&in, TAG_FIRST, &value)) return false;
            uint64_t size = span_size(value);
            if (!append(&column->value_offsets, &size, 8) || !append(&column->values, value.at, size))
                return false;
        }
    } else if (field->dtype == AS_INT64) {
        for (uint64_t value; in.at < in.end; count++) {
            if (!take_varint(&in, 10, &value) || !append(&column->values, &value, 8)) return false;
        }
    } else {
        count = span_size(in) / width_of(field);
        if (span_size(in) % width_of(field) || !append(&column->values, in.at, span_size(in))) return false;
    }
    store64(column->row_offsets.data + 8 * (row + 1), count);
    return has_right_length(field, count);
}

static bool add_record(Column *columns, const Names *plan, size_t row, Span features) {
    if (!unwrap(&features, TAG_FIRST)) return false;
    while (features.at < features.end) {
        const Field *field;
        Span values;
        bool is_gap;
        if (!take_feature(&features, plan, &field, &values, &is_gap)) return false;
        if (!field) continue;
        Column *column = &columns[field->name.number];
        if (column->present.data[row]) return false;
        if (is_gap) continue;
        column->present.data[row] = true;
        bool is_scalar = field->length == SCALAR;
        if (is_scalar ? !add_scalar(column, field, row, values) : !add_list(column, field, row, values))
            return false;
    }
    return true;
}

static void sum_up(Buffer *sizes) {
    uint64_t total = 0;
    for (size_t at = 0; at < sizes->size; at += 8)
        store64(sizes->data + at, total += load64(sizes->data + at));
}

/* Whether each string is UTF-8: all are, taken together, and none starts inside a character. */
static bool is_text(const Column *column) {
    const Buffer *values = &column->values, *offsets = &column->value_offsets;
    for (size_t at = 0, start; at < offsets->size; at += 8) {
        start = load64(offsets->data + at);
        if (start < values->size && (values->data[start] & 0xC0) == 0x80) return false;
    }
    return !values->size || is_utf8(span_at(values->data, values->size));
}

static HOT bool fill_columns(Column *columns, const Names *plan, const Span *buffers, size_t count,
                             Span places) {
    size_t rows = span_size(places) / PLACE;
    for (size_t i = 0; i < plan->count; i++) {
        if (!start_column(&columns[i], name_at(plan, i), rows)) return false;
    }
    for (size_t row = 0; row < rows; row++, places.at += PLACE) {
        Span payload;
        if (row + 1 < rows && find_payload(places.at + PLACE, buffers, count, &payload)) {
            prefetch_lines(payload.at, 0, span_size(payload)); /* Shuffled records lie far apart. */
        }
        if (!find_payload(places.at, buffers, count, &payload) || !add_record(columns, plan, row, payload))
            return false;
    }
    for (size_t i = 0; i < plan->count; i++) {
        const Field *field = name_at(plan, i);
        sum_up(&columns[i].row_offsets);
        sum_up(&columns[i].value_offsets);
        if (field->dtype == AS_STRING && !is_text(&columns[i])) return false;
    }
    return true;
}

/* Frees a buffer, once a copy is added to `*list`. A list that cannot take it is cleared. */
static void hand_over(Buffer *buffer, PyObject **list) {
    if (*list && !add_to(*list, PyByteArray_FromStringAndSize((char *)buffer->data, buffer->size)))
        Py_CLEAR(*list);
    free_buffer(buffer);
}

EXPORTED(decode_columns, args) {
    PyObject *capsule, *sources;
    VIEW places = {0};
    if (!PyArg_ParseTuple(args, "OO!y*", &capsule, &PyTuple_Type, &sources, &places)) return NULL;
    const Names *plan = PyCapsule_GetPointer(capsule, PLAN);
    if (!plan) return NULL;
    Py_ssize_t count = PyTuple_Size(sources), size;
    MEMORY Span *buffers = calloc(count + 1, sizeof *buffers);
    MEMORY Column *columns = calloc(plan->count + 1, sizeof *columns);
    if (!buffers || !columns) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) {
        char *data;
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(sources, i), &data, &size) < 0) return NULL;
        buffers[i] = span_at(data, size);
    }
    bool regular;
    WITHOUT_GIL(regular = fill_columns(columns, plan, buffers, count, span_of(&places)));
    PyObject *parts = regular ? PyList_New(0) : NULL;
    for (Column *column = columns; column < columns + plan->count; column++) {
        hand_over(&column->present, &parts), hand_over(&column->row_offsets, &parts);
        hand_over(&column->values, &parts), hand_over(&column->value_offsets, &parts);
    }
    return parts ? parts : decline();
}

/* ---- One record, as a dict. Here NULL with no exception set means that it is not regular. ---- */

static inline PyObject *take_object(Span *in, const Field *field) {
    if (field->dtype >= AS_STRING) {
        Span value;
        return take_field(in, TAG_FIRST, &value) ? text_or_bytes(value, field->dtype == AS_STRING) : NULL;
    }
    if (field->dtype == AS_INT64) {
        uint64_t value;
        return take_varint(in, 10, &value) ? PyLong_FromLongLong((long long)value) : NULL;
    }
    if (span_size(*in) < width_of(field)) return NULL;
    union {
        float narrow;
        double wide;
    } value;
    memcpy(&value, in->at, width_of(field));
    in->at += width_of(field);
    return PyFloat_FromDouble(field->dtype == AS_FLOAT32 ? value.narrow : value.wide);
}

static PyObject *feature_object(Span in, const Field *field) {
    REFERENCE *result = field->length == SCALAR ? take_object(&in, field) : PyList_New(0);
    size_t count = field->length == SCALAR;
    for (; result && in.at < in.end; count++) {
        if (field->length == SCALAR || !add_to(result, take_object(&in, field))) return NULL;
    }
    return has_right_length(field, count) ? Py_XNewRef(result) : NULL;
}

static bool fill_row(PyObject *row, PyObject *blank, const Names *plan, Span features) {
    if (!unwrap(&features, TAG_FIRST)) return false;
    while (features.at < features.end) {
        const Field *field;
        Span values;
        bool is_gap;
        if (!take_feature(&features, plan, &field, &values, &is_gap)) return false;
        if (!field) continue;
        if (is_gap) {
            if (PyDict_GetItem(row, field->key) != PyDict_GetItem(blank, field->key)) return false;
            if (field->flag != Py_None && PyDict_GetItem(row, field->flag) == Py_True) return false;
            continue;
        }
        REFERENCE *value = feature_object(values, field);
        if (!value || PyDict_SetItem(row, field->key, value) < 0) return false;
        if (field->flag != Py_None && PyDict_SetItem(row, field->flag, Py_True) < 0) return false;
    }
    return true;
}

EXPORTED(decode_row, args) {
    PyObject *capsule, *blank;
    const uint8_t *data;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "OO!y#", &capsule, &PyDict_Type, &blank, &data, &size)) return NULL;
    const Names *plan = PyCapsule_GetPointer(capsule, PLAN);
    REFERENCE *row = plan ? PyDict_Copy(blank) : NULL;
    return row && fill_row(row, blank, plan, span_at(data, size)) ? Py_NewRef(row) : decline();
}

/* ---- What the keys of many records hold, where there is no schema yet ---- */

typedef struct {
    Name name;
    size_t last_row, filled, empty, longest; /* Rows count from 1. */
    int kinds;                               /* A bit for each of bytes, float and int64. */
    bool is_binary;
} Key;

static inline bool survey_feature(Key *key, Span in) {
    if (in.at == in.end) return true;
    uint8_t tag = *in.at;
    if ((tag != BYTES_LIST && tag != FLOAT_LIST && tag != INT64_LIST) || !unwrap(&in, tag)) return false;
    if (tag != BYTES_LIST && !unwrap(&in, TAG_FIRST)) return false;
    size_t count = 0;
    if (tag == BYTES_LIST) {
        for (Span value; in.at < in.end; count++) {
            if (!take_field(&in, TAG_FIRST, &value)) return false;
            key->is_binary = key->is_binary || !is_utf8(value);
        }
    } else if (tag == FLOAT_LIST) {
        if (span_size(in) % 4) return false;
        count = span_size(in) / 4;
    } else {
        for (uint64_t value; in.at < in.end; count++) {
            if (!take_varint(&in, 10, &value)) return false;
        }
    }
    key->kinds |= 1 << ((tag >> 3) - 1);
    key->filled += count > 0;
    key->empty += count == 0;
    if (count > key->longest) key->longest = count;
    return true;
}

static bool survey_records(Names *keys, Span data, Span places) {
    for (size_t row = 1; span_size(places) >= PLACE; row++, places.at += PLACE) {
        Span features, name, feature;
        if (!find_payload(places.at, &data, 1, &features) || !unwrap(&features, TAG_FIRST)) return false;
        while (features.at < features.end) {
            if (!take_entry(&features, &name, &feature)) return false;
            Key *key = find_name(keys, NULL, name, data.end);
            if (!key) key = add_name(keys, NULL, name, sizeof *key);
            if (!key || key->last_row == row || !survey_feature(key, feature)) return false;
            key->last_row = row;
        }
    }
    return true;
}

EXPORTED(survey_keys, args) {
    VIEW data = {0}, places = {0};
    if (!PyArg_ParseTuple(args, "y*y*", &data, &places)) return NULL;
    SCOPED(free_names) Names keys = {0};
    bool regular;
    WITHOUT_GIL(regular = survey_records(&keys, span_of(&data), span_of(&places)));
    REFERENCE *found = regular ? PyList_New(0) : NULL;
    for (size_t i = 0; found && i < keys.count; i++) {
        const Key *key = name_at(&keys, i);
        PyObject *item = Py_BuildValue("NinnnN", text_or_bytes(key->name.text, true), key->kinds, key->filled,
                                       key->empty, key->longest, PyBool_FromLong(key->is_binary));
        if (!add_to(found, item)) return decline();
    }
    return found ? Py_NewRef(found) : decline();
}
