/* Python's rows, built from columns and taken apart into columns. Whatever is not plain is left to Python. */
#include "bytes.h"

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

EXPORTED(transposed, args) {
    PyObject *rows;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(args, "O!n", &PyTuple_Type, &rows, &width)) return NULL;
    REFERENCE *result = PyList_New(width);
    MEMORY PyObject **keys = calloc(width + 1, sizeof *keys), **columns = calloc(width + 1, sizeof *columns);
    if (!result || !keys || !columns) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < width; i++) {
        if (!(columns[i] = PyList_New(PyTuple_Size(rows)))) return NULL;
        PyList_SetItem(result, i, columns[i]);
    }
    for (Py_ssize_t index = 0, count = PyTuple_Size(rows); index < count; index++) {
        PyObject *row = PyTuple_GetItem(rows, index), *key, *value;
        if (!PyDict_CheckExact(row) || PyDict_Size(row) != width) Py_RETURN_NONE;
        for (Py_ssize_t i = 0, place = 0; PyDict_Next(row, &place, &key, &value); i++) {
            if (!index) keys[i] = key;
            if (!PyUnicode_CheckExact(key) || (key != keys[i] && PyUnicode_Compare(key, keys[i])))
                Py_RETURN_NONE;
            PyList_SetItem(columns[i], index, Py_NewRef(value));
        }
    }
    return Py_NewRef(result);
}

/* False for a value that Arrow's type cannot hold. For text, `slots` are offsets. */
static bool put_value(PyObject *value, uint8_t *slots, size_t index, Buffer *text) {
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
    const char *bytes = PyUnicode_CheckExact(value) ? PyUnicode_AsUTF8AndSize(value, &size) : NULL;
    return bytes && text->size + size <= INT32_MAX && append(text, bytes, size);
}

EXPORTED(plain_column, values) {
    if (PyList_Size(values) < 0) return NULL;
    size_t count = (size_t)PyList_Size(values);
    SCOPED(free_buffer) Buffer valid = {0}, slots = {0}, text = {0};
    if (!pad(&valid, (count + 7) / 8) || !pad(&slots, 8 * count)) return PyErr_NoMemory();
    PyTypeObject *kind = NULL;
    for (size_t i = 0; i < count; i++) {
        PyObject *value = PyList_GetItem(values, (Py_ssize_t)i);
        if (value != Py_None) {
            if (!kind) kind = Py_TYPE(value);
            if (Py_TYPE(value) != kind || !put_value(value, slots.data, i, &text)) return decline();
            valid.data[i / 8] |= (uint8_t)(1 << i % 8);
        }
        if (kind == &PyUnicode_Type) store32(slots.data + 4 * i + 4, (uint32_t)text.size);
    }
    if (kind == &PyUnicode_Type) slots.size = 4 * count + 4;
    if (!kind) Py_RETURN_NONE;
    return Py_BuildValue("ONNN", kind, as_bytes(&valid), as_bytes(&slots), as_bytes(&text));
}
