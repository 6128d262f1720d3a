/* Python's rows, built from columns and taken apart into columns. Whatever is not plain is left to Python. */
#include "kernel.h"

EXPORTED(row_at, args) {
    PyObject *blank, *columns, *name;
    Py_ssize_t index, place = 0;
    if (!PyArg_ParseTuple(args, "O!O!n", &PyDict_Type, &blank, &PyList_Type, &columns, &index)) return NULL;
    PyObject *row = PyDict_Copy(blank); /* Which is far quicker than letting a dict grow. */
    for (Py_ssize_t i = 0; row && PyDict_Next(blank, &place, &name, NULL); i++) {
        PyObject *column = PyList_GetItem(columns, i), *value = column ? PyList_GetItem(column, index) : NULL;
        /* There are more columns than the processor will follow by itself. */
        if (value && index + AHEAD < PyList_Size(column)) {
            __builtin_prefetch(PyList_GetItem(column, index + AHEAD), 1);
        }
        if (!value || PyDict_SetItem(row, name, value) < 0) Py_CLEAR(row);
    }
    return row;
}

EXPORTED(plain_size, row) {
    PyObject *value;
    Py_ssize_t place = 0, size = PyDict_CheckExact(row) ? 0 : -1;
    while (size >= 0 && PyDict_Next(row, &place, NULL, &value)) {
        if (PyUnicode_CheckExact(value)) size += PyUnicode_GetLength(value);
        else if (PyBytes_CheckExact(value)) size += PyBytes_Size(value);
        else if (!(PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyBool_Check(value) ||
                   value == Py_None)) size = -1;
    }
    return PyLong_FromSsize_t(size);
}

/* Puts a row's values in their columns. False unless it has these texts as keys, in this order. */
static bool put_row(PyObject *row, PyObject **keys, PyObject **columns, Py_ssize_t width, Py_ssize_t index) {
    PyObject *key, *value;
    Py_ssize_t place = 0;
    if (!PyDict_CheckExact(row) || PyDict_Size(row) != width) return false;
    for (Py_ssize_t i = 0; PyDict_Next(row, &place, &key, &value); i++) {
        if (!index) keys[i] = key;
        if (!PyUnicode_CheckExact(key) || (key != keys[i] && PyUnicode_Compare(key, keys[i]))) return false;
        PyList_SetItem(columns[i], index, Py_NewRef(value));
    }
    return true;
}

EXPORTED(transposed, args) {
    PyObject *rows;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(args, "O!n", &PyTuple_Type, &rows, &width)) return NULL;
    Py_ssize_t count = PyTuple_Size(rows);
    PyObject *result = PyList_New(width);
    if (!result) return NULL;
    PyObject **keys = calloc(2 * (size_t)width + 1, sizeof *keys);
    bool fits = keys || PyErr_NoMemory();
    for (Py_ssize_t i = 0; fits && i < width; i++) {
        fits = (keys[width + i] = PyList_New(count)) && PyList_SetItem(result, i, keys[width + i]) == 0;
    }
    for (Py_ssize_t i = 0; fits && i < count; i++) {
        fits = put_row(PyTuple_GetItem(rows, i), keys, keys + width, width, i);
    }
    free(keys);
    if (fits) return result;
    Py_DECREF(result);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* False for a value that Arrow's type cannot hold. For text, `slots` are offsets and `*text` its bytes. */
static bool put_value(PyObject *value, uint8_t *slots, size_t index, const char **text) {
    if (PyLong_CheckExact(value)) {
        int overflow;
        store64(slots + 8 * index, (uint64_t)PyLong_AsLongLongAndOverflow(value, &overflow));
        return !overflow;
    }
    if (PyFloat_CheckExact(value)) {
        double number = PyFloat_AsDouble(value);
        memcpy(slots + 8 * index, &number, 8);
        return true;
    }
    Py_ssize_t size;
    if (!PyUnicode_CheckExact(value) || !(*text = PyUnicode_AsUTF8AndSize(value, &size))) return false;
    uint64_t end = load32(slots + 4 * index) + (uint64_t)size;
    store32(slots + 4 * index + 4, (uint32_t)end);
    return end <= INT32_MAX;
}

EXPORTED(plain_column, values) {
    if (PyList_Size(values) < 0) return NULL;
    size_t count = (size_t)PyList_Size(values), mask_size = (count + 7) / 8;
    uint8_t *slots = calloc(8 * count + 8 + mask_size, 1);
    const char **texts = calloc(count + 1, sizeof *texts);
    PyTypeObject *kind = NULL;
    PyObject *result = NULL, *data = NULL;
    bool fits = (slots && texts) || PyErr_NoMemory();
    for (size_t i = 0; fits && i < count; i++) {
        PyObject *value = PyList_GetItem(values, (Py_ssize_t)i);
        if (value == Py_None) {
            if (kind == &PyUnicode_Type) store32(slots + 4 * i + 4, load32(slots + 4 * i));
            continue;
        }
        if (!kind) kind = Py_TYPE(value);
        slots[8 * count + 8 + i / 8] |= (uint8_t)(1 << i % 8);
        fits = Py_TYPE(value) == kind && put_value(value, slots, i, &texts[i]);
    }
    bool is_text = kind == &PyUnicode_Type;
    if (fits && kind && (data = PyBytes_FromStringAndSize(NULL, is_text ? load32(slots + 4 * count) : 0))) {
        char *to = PyBytes_AsString(data);
        for (size_t i = 0; is_text && i < count; i++) {
            size_t start = load32(slots + 4 * i);
            if (texts[i]) memcpy(to + start, texts[i], load32(slots + 4 * i + 4) - start);
        }
        result = Py_BuildValue("Oy#y#N", kind, slots + 8 * count + 8, (Py_ssize_t)mask_size, slots,
                               (Py_ssize_t)(is_text ? 4 * count + 4 : 8 * count), data);
    } else if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_UnicodeError)) {
        PyErr_Clear();
        result = Py_NewRef(Py_None);
    }
    free(texts);
    free(slots);
    return result;
}
