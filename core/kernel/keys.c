/* Mixing keys, and hashing values into them, with SplitMix64. */
#include "bytes.h"

static inline uint64_t mixed(uint64_t key) {
    key += 0x9e3779b97f4a7c15;
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9;
    key = (key ^ key >> 27) * 0x94d049bb133111eb;
    return key ^ key >> 31;
}

static bool mix_values(uint8_t *keys, const uint8_t *present, const Strings values) {
    for (size_t i = 0; i < values.count; i++) {
        uint64_t key = load64(keys + 8 * i), last = 0;
        if (present[i]) {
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

EXPORTED(mix_values, args) {
    VIEW keys = {0}, present = {0}, offsets = {0}, data = {0};
    if (!PyArg_ParseTuple(args, "w*y*y*y*", &keys, &present, &offsets, &data)) return NULL;
    bool fits = keys.len == 8 * present.len && offsets.len == keys.len + 8;
    WITHOUT_GIL(fits = fits && mix_values(keys.buf, present.buf, strings_of(&data, &offsets)));
    return fits ? Py_NewRef(Py_None) : refuse("the buffers do not fit the keys");
}

EXPORTED(mix_keys, args) {
    VIEW view = {0};
    if (!PyArg_ParseTuple(args, "w*", &view)) return NULL;
    uint8_t *key = view.buf;
    WITHOUT_GIL(for (Py_ssize_t i = 0; i < view.len / 8; i++, key += 8) store64(key, mixed(load64(key))));
    Py_RETURN_NONE;
}
