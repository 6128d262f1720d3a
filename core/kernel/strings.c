/* A decoded column's strings, as Python objects or as hashes for buckets. */
#include "bytes.h"

static inline bool value_at(const Strings *strings, size_t place, Span *value) {
    if (string_at(strings, place, value)) return true;
    PyErr_SetString(PyExc_ValueError, "an offset lies outside the values");
    return false;
}

/* Categories repeat, so a value that was seen lately shares the object made for it. */
static void make_strings(PyObject **out, const Strings *strings, bool as_text) {
    struct {
        Span value;
        PyObject *object; /* `out` owns it. */
    } recent[512] = {0}, *seen;
    Span value;
    for (size_t i = 0; i < count_of(strings) && value_at(strings, i, &value); i++) {
        size_t size = span_size(value);
        uint64_t head = head_of(value, limit_of(strings));
        seen = &recent[(head ^ (size > 8 ? load64(value.end - 8) << 1 : 0)) * SPREAD >> 55];
        bool same = seen->object && span_size(seen->value) == size && !memcmp(seen->value.at, value.at, size);
        PyObject *replaced = out[i], *item = same ? Py_NewRef(seen->object) : text_or_bytes(value, as_text);
        if (!item) return;
        out[i] = seen->object = item;
        seen->value = value;
        Py_XDECREF(replaced);
    }
}

EXPORTED(fill_strings, args) {
    PyObject *array;
    Py_buffer out;
    Strings strings;
    int as_text;
    if (!PyArg_ParseTuple(args, "Oy*y*p", &array, &strings.values, &strings.offsets, &as_text)) return NULL;
    if (PyObject_GetBuffer(array, &out, PyBUF_WRITABLE | PyBUF_FORMAT | PyBUF_C_CONTIGUOUS) == 0) {
        if (strcmp(out.format, "O") || (size_t)out.len / sizeof(PyObject *) != count_of(&strings)) {
            PyErr_SetString(PyExc_ValueError, "expected an array of objects, one for each value");
        } else {
            make_strings(out.buf, &strings, as_text);
        }
        PyBuffer_Release(&out);
    }
    RELEASE(&strings.values, &strings.offsets);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

EXPORTED(string_crcs, args) {
    Strings strings;
    Span value;
    if (!PyArg_ParseTuple(args, "y*y*", &strings.values, &strings.offsets)) return NULL;
    PyObject *crcs = PyByteArray_FromStringAndSize(NULL, 4 * (Py_ssize_t)count_of(&strings));
    char *out = crcs ? PyByteArray_AsString(crcs) : NULL;
    for (size_t i = 0; crcs && i < count_of(&strings); i++) {
        if (value_at(&strings, i, &value)) store32(out + 4 * i, masked_crc32c(value.at, span_size(value)));
        else Py_CLEAR(crcs);
    }
    RELEASE(&strings.values, &strings.offsets);
    return crcs;
}
