/* A column's strings, as Python objects or as hashes. */
#include "bytes.h"

/* Categories repeat, so a value that was seen lately shares the object made for it. */
EXPORTED(fill_strings, args) {
    PyObject *array;
    VIEW values = {0}, offsets = {0}, view = {0};
    int as_text;
    if (!PyArg_ParseTuple(args, "Oy*y*p", &array, &values, &offsets, &as_text)) return NULL;
    if (PyObject_GetBuffer(array, &view, PyBUF_WRITABLE | PyBUF_FORMAT | PyBUF_C_CONTIGUOUS) < 0) return NULL;
    const Strings strings = strings_of(&values, &offsets);
    if (strcmp(view.format, "O") || (size_t)view.len / sizeof(PyObject *) != strings.count)
        return refuse("expected an array of objects, one for each value");
    struct {
        Span value;
        PyObject *object; /* The array owns it. */
    } recent[512] = {0}, *seen;
    PyObject **out = view.buf;
    for (size_t i = 0; i < strings.count; i++) {
        Span value;
        if (!string_at(&strings, i, &value)) return refuse("an offset lies outside the values");
        size_t size = span_size(value);
        uint64_t ends = head_of(value, strings.values.end) ^ (size > 8 ? load64(value.end - 8) << 1 : 0);
        seen = &recent[ends * SPREAD >> 55];
        bool same = seen->object && span_size(seen->value) == size && !memcmp(seen->value.at, value.at, size);
        PyObject *replaced = out[i], *item = same ? Py_NewRef(seen->object) : text_or_bytes(value, as_text);
        if (!item) return NULL;
        out[i] = seen->object = item;
        seen->value = value;
        Py_XDECREF(replaced);
    }
    Py_RETURN_NONE;
}

EXPORTED(string_crcs, args) {
    VIEW values = {0}, offsets = {0};
    if (!PyArg_ParseTuple(args, "y*y*", &values, &offsets)) return NULL;
    const Strings strings = strings_of(&values, &offsets);
    REFERENCE *crcs = PyByteArray_FromStringAndSize(NULL, 4 * (Py_ssize_t)strings.count);
    char *out = crcs ? PyByteArray_AsString(crcs) : NULL;
    for (size_t i = 0; crcs && i < strings.count; i++) {
        Span value;
        if (!string_at(&strings, i, &value)) return refuse("an offset lies outside the values");
        store32(out + 4 * i, masked_crc32c(value.at, span_size(value)));
    }
    return Py_XNewRef(crcs);
}

/* One step of SplitMix64. */
static inline uint64_t mixed(uint64_t key) {
    key += SPREAD;
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9;
    key = (key ^ key >> 27) * 0x94d049bb133111eb;
    return key ^ key >> 31;
}

static bool mix_keys(uint8_t *keys, size_t count, const uint8_t *present, const Strings values) {
    for (size_t i = 0; i < count; i++) {
        uint64_t key = load64(keys + 8 * i), last = 0;
        if (present && present[i]) {
            Span value;
            if (!string_at(&values, i, &value)) return false;
            key = mixed(key ^ (span_size(value) + 1));
            for (; span_size(value) >= 8; value.at += 8) key = mixed(key ^ load64(value.at));
            for (; value.at < value.end; value.at++) last = last << 8 | *value.at;
        }
        store64(keys + 8 * i, mixed(key ^ last));
    }
    return true;
}

EXPORTED(mix_keys, args) {
    VIEW keys = {0}, present = {0}, offsets = {0}, data = {0};
    if (!PyArg_ParseTuple(args, "w*|y*y*y*", &keys, &present, &offsets, &data)) return NULL;
    bool fits = !present.obj || (keys.len == 8 * present.len && offsets.len == keys.len + 8);
    WITHOUT_GIL(fits = fits && mix_keys(keys.buf, keys.len / 8, present.buf, strings_of(&data, &offsets)));
    return fits ? Py_NewRef(Py_None) : refuse("the buffers do not fit the keys");
}
