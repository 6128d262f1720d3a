/* Decodes Examples, from bytes that are not trusted.
 *
 * Only the regular encoding is decoded here: each key once, numbers packed, no unknown fields. For
 * anything else, damaged or merely unusual, a function returns None, and protobuf gives the verdict. */
#include "wire.h"

/* ---- The plan: which keys to decode, and as what ---- */

enum { AS_INT64, AS_FLOAT32, AS_FLOAT64, AS_STRING, AS_BYTES }; /* As in decode.py. */
enum { SCALAR = -2, VARIABLE = -1 };

typedef struct {
    PyObject *name, *flag; /* In a row, the key `flag` is set to True beside the value, unless it is None. */
    const char *key;
    uint64_t head;
    Py_ssize_t key_size, length; /* SCALAR, VARIABLE or a fixed length. */
    int dtype;
} Field;

typedef struct {
    PyObject *description; /* Owns the names. */
    Py_ssize_t count;
    size_t mask;
    Field **slots;
    Field fields[];
} Plan;

static const char PLAN[] = "shardwright.decode_plan";

/* The key's slot, or the free one where it would go. */
static inline Field **slot_of(const Plan *plan, Span key, uint64_t head) {
    size_t size = span_size(key);
    uint64_t hash = size <= 8 ? head : masked_crc32c(key.at, size);
    for (size_t slot = (size_t)((hash ^ hash >> 32) * SPREAD >> 40);; slot++) {
        Field **found = &plan->slots[slot & plan->mask], *field = *found;
        if (!field || (field->head == head && (size_t)field->key_size == size &&
                       (size <= 8 || !memcmp(field->key, key.at, size)))) {
            return found;
        }
    }
}

static void free_plan(PyObject *capsule) {
    Plan *plan = PyCapsule_GetPointer(capsule, PLAN);
    Py_XDECREF(plan->description);
    free(plan->slots);
    free(plan);
}

EXPORTED(decode_plan, description) {
    Py_ssize_t count = PyTuple_Size(description);
    if (count < 0) return NULL;
    Plan *plan = calloc(1, sizeof *plan + (size_t)count * sizeof(Field));
    if (!plan) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(plan, PLAN, free_plan);
    if (!capsule) return free(plan), NULL;
    plan->description = Py_NewRef(description);
    plan->count = count;
    while (plan->mask < 16 * (size_t)count) plan->mask = 2 * plan->mask + 1;
    if (!(plan->slots = calloc(plan->mask + 1, sizeof *plan->slots))) PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
        Field *field = &plan->fields[i];
        if (PyArg_ParseTuple(PyTuple_GetItem(description, i), "UinO", &field->name, &field->dtype,
                             &field->length, &field->flag) &&
            (field->key = PyUnicode_AsUTF8AndSize(field->name, &field->key_size))) {
            Span key = {(const uint8_t *)field->key, (const uint8_t *)field->key + field->key_size};
            field->head = head_of(key, key.end);
            *slot_of(plan, key, field->head) = field;
        }
    }
    if (PyErr_Occurred()) Py_CLEAR(capsule);
    return capsule;
}

/* Takes one entry of the feature map. `field` is NULL for a key that is not wanted. `values` holds packed
 * numbers, or the fields of a BytesList. A gap, as TFX writes it, has no kind or lacks a due value. */
static inline bool take_feature(Span *features, const Plan *plan, const Field **field, Span *values,
                                bool *is_gap) {
    Span key;
    if (!take_entry(features, &key, values)) return false;
    if (!(*field = *slot_of(plan, key, head_of(key, features->end)))) return true;
    if ((*is_gap = values->at == values->end)) return true;
    int dtype = (*field)->dtype;
    uint8_t tag = dtype == AS_INT64 ? TAG_THIRD : dtype == AS_FLOAT32 ? TAG_SECOND : TAG_FIRST;
    if (!unwrap(values, tag)) return false;
    *is_gap = values->at == values->end && (*field)->length != VARIABLE && (*field)->length != 0;
    return dtype >= AS_STRING || unwrap(values, TAG_FIRST);
}

static inline size_t width_of(const Field *field) { return field->dtype == AS_FLOAT32 ? 4 : 8; }

static inline bool has_right_length(const Field *field, size_t count) {
    return field->length == VARIABLE || count == (field->length == SCALAR ? 1 : (size_t)field->length);
}

/* ---- Many records, as columns ---- */

static bool fill_with_zeros(Buffer *buffer, size_t size) {
    buffer->size = size;
    buffer->capacity = size + 1;
    return (buffer->data = calloc(size + 1, 1)) != NULL;
}

/* A scalar has one value for each row, with zero or no bytes in a gap. Both kinds of offset are gathered
 * as sizes, and summed at the end. */
typedef struct {
    Buffer present, row_offsets, values, value_offsets;
} Column;

static bool start_column(Column *column, const Field *field, size_t rows) {
    bool scalar = field->length == SCALAR, numbers = field->dtype < AS_STRING;
    return fill_with_zeros(&column->present, rows) &&
           fill_with_zeros(&column->row_offsets, scalar ? 0 : 8 * (rows + 1)) &&
           fill_with_zeros(&column->values, scalar && numbers ? width_of(field) * rows : 0) &&
           fill_with_zeros(&column->value_offsets, numbers ? 0 : 8 * (scalar ? rows + 1 : 1));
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

static bool add_record(Column *columns, const Plan *plan, size_t row, Span features) {
    if (!unwrap(&features, TAG_FIRST)) return false;
    while (features.at < features.end) {
        const Field *field;
        Span values;
        bool is_gap;
        if (!take_feature(&features, plan, &field, &values, &is_gap)) return false;
        if (!field) continue;
        Column *column = &columns[field - plan->fields];
        if (column->present.data[row]) return false;
        if (is_gap) continue;
        column->present.data[row] = true;
        if (!(field->length == SCALAR ? add_scalar(column, field, row, values)
                                      : add_list(column, field, row, values))) {
            return false;
        }
    }
    return true;
}

static void sum_up(Buffer *sizes) {
    uint64_t total = 0;
    for (size_t at = 0; at < sizes->size; at += 8)
        store64(sizes->data + at, total += load64(sizes->data + at));
}

static bool fill_columns(Column *columns, const Plan *plan, const Span *buffers, size_t count,
                         Py_buffer *places) {
    size_t rows = (size_t)places->len / PLACE;
    for (Py_ssize_t i = 0; i < plan->count; i++) {
        if (!start_column(&columns[i], &plan->fields[i], rows)) return false;
    }
    const uint8_t *place = places->buf;
    for (size_t row = 0; row < rows; row++, place += PLACE) {
        Span payload;
        /* Shuffled records lie far apart. */
        if (row + 1 < rows && find_payload(place + PLACE, buffers, count, &payload)) {
            prefetch_lines(payload.at, 0,
                           span_size(payload) < MOST_PREFETCHED ? span_size(payload) : MOST_PREFETCHED);
        }
        if (!find_payload(place, buffers, count, &payload) || !add_record(columns, plan, row, payload))
            return false;
    }
    for (Py_ssize_t i = 0; i < plan->count; i++) {
        sum_up(&columns[i].row_offsets);
        sum_up(&columns[i].value_offsets);
    }
    return true;
}

/* Moves a column's four buffers into `list`, if there is one, and frees them. */
static void hand_over(Column *column, PyObject **list) {
    Buffer *parts[] = {&column->present, &column->row_offsets, &column->values, &column->value_offsets};
    for (size_t i = 0; i < 4; i++) {
        if (*list) {
            PyObject *copy =
                PyByteArray_FromStringAndSize((char *)parts[i]->data, (Py_ssize_t)parts[i]->size);
            if (!copy || PyList_Append(*list, copy) < 0) Py_CLEAR(*list);
            Py_XDECREF(copy);
        }
        free(parts[i]->data);
    }
}

EXPORTED(decode_columns, args) {
    PyObject *capsule, *sources, *result = NULL;
    Py_buffer places;
    if (!PyArg_ParseTuple(args, "OO!y*", &capsule, &PyTuple_Type, &sources, &places)) return NULL;
    const Plan *plan = PyCapsule_GetPointer(capsule, PLAN);
    size_t count = (size_t)PyTuple_Size(sources);
    Span *buffers = calloc(count + 1, sizeof *buffers);
    Column *columns = plan ? calloc((size_t)plan->count + 1, sizeof *columns) : NULL;
    if (plan && !(buffers && columns)) PyErr_NoMemory();
    for (size_t i = 0; i < count && !PyErr_Occurred(); i++) {
        char *data;
        Py_ssize_t size;
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(sources, (Py_ssize_t)i), &data, &size) == 0) {
            buffers[i] = (Span){(uint8_t *)data, (uint8_t *)data + size};
        }
    }
    if (!PyErr_Occurred()) {
        bool regular;
        Py_BEGIN_ALLOW_THREADS
        regular = fill_columns(columns, plan, buffers, count, &places);
        Py_END_ALLOW_THREADS
        if (regular) result = PyList_New(0);
        for (Py_ssize_t i = 0; i < plan->count; i++) hand_over(&columns[i], &result);
        if (!regular) result = Py_NewRef(Py_None);
    }
    free(columns);
    free(buffers);
    PyBuffer_Release(&places);
    return result;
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
    PyObject *result = field->length == SCALAR ? take_object(&in, field) : PyList_New(0);
    if (field->length == SCALAR) {
        if (in.at != in.end) Py_CLEAR(result);
        return result;
    }
    while (result && in.at < in.end) {
        PyObject *value = take_object(&in, field);
        if (!value || PyList_Append(result, value) < 0) Py_CLEAR(result);
        Py_XDECREF(value);
    }
    if (result && !has_right_length(field, (size_t)PyList_Size(result))) Py_CLEAR(result);
    return result;
}

static bool fill_row(PyObject *row, PyObject *blank, const Plan *plan, Span features) {
    if (!unwrap(&features, TAG_FIRST)) return false;
    while (features.at < features.end) {
        const Field *field;
        Span values;
        bool is_gap;
        if (!take_feature(&features, plan, &field, &values, &is_gap)) return false;
        if (!field) continue;
        if (is_gap) {
            if (PyDict_GetItem(row, field->name) != PyDict_GetItem(blank, field->name)) return false;
            if (field->flag != Py_None && PyDict_GetItem(row, field->flag) == Py_True) return false;
            continue;
        }
        PyObject *value = feature_object(values, field);
        bool stored = value && PyDict_SetItem(row, field->name, value) == 0;
        Py_XDECREF(value);
        if (!stored || (field->flag != Py_None && PyDict_SetItem(row, field->flag, Py_True) < 0))
            return false;
    }
    return true;
}

EXPORTED(decode_row, args) {
    PyObject *capsule, *blank;
    const uint8_t *data;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "OO!y#", &capsule, &PyDict_Type, &blank, &data, &size)) return NULL;
    const Plan *plan = PyCapsule_GetPointer(capsule, PLAN);
    PyObject *row = plan ? PyDict_Copy(blank) : NULL;
    if (!row || fill_row(row, blank, plan, (Span){data, data + size})) return row;
    Py_DECREF(row);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_UnicodeDecodeError)) return NULL;
    PyErr_Clear();
    Py_RETURN_NONE;
}
