/* Tells what the keys of many Examples hold, where there is no schema yet. As in decode.c, the bytes are not
 * trusted, and an unusual encoding gives None. */
#include "wire.h"

typedef struct {
    Span key;
    uint64_t head;
    size_t last_row, filled, empty, longest; /* Rows count from 1. */
    int kinds;                               /* A bit for each of bytes, float and int64. */
    bool is_binary;
} Key;

typedef struct {
    Buffer keys;
    size_t mask;
    uint32_t *slots; /* Each holds a key's number from 1, or zero. */
} Keys;

static inline uint32_t *key_slot(const Keys *all, Span key, uint64_t head) {
    size_t size = span_size(key);
    uint64_t hash = size <= 8 ? head : masked_crc32c(key.at, size);
    for (size_t slot = (size_t)((hash ^ hash >> 32) * SPREAD >> 32);; slot++) {
        uint32_t *found = &all->slots[slot & all->mask];
        if (!*found) return found;
        const Key *known = (Key *)all->keys.data + *found - 1;
        if (known->head == head && span_size(known->key) == size &&
            (size <= 8 || !memcmp(known->key.at, key.at, size))) {
            return found;
        }
    }
}

static bool add_slots(Keys *all) {
    free(all->slots);
    all->mask = all->mask ? 4 * all->mask + 3 : 1023;
    if (!(all->slots = calloc(all->mask + 1, sizeof *all->slots))) return false;
    const Key *keys = (Key *)all->keys.data;
    for (uint32_t i = 0; i < all->keys.size / sizeof(Key); i++)
        *key_slot(all, keys[i].key, keys[i].head) = i + 1;
    return true;
}

static inline Key *find_key(Keys *all, Span key, uint64_t head) {
    uint32_t number = *key_slot(all, key, head);
    if (!number) {
        Key new = {.key = key, .head = head};
        if (!append(&all->keys, &new, sizeof new)) return NULL;
        *key_slot(all, key, head) = number = (uint32_t)(all->keys.size / sizeof new);
        if (number > all->mask / 4 && !add_slots(all)) return NULL;
    }
    return (Key *)all->keys.data + number - 1;
}

static inline bool survey_feature(Key *key, Span in) {
    if (in.at == in.end) return true;
    uint8_t tag = *in.at;
    if ((tag != TAG_FIRST && tag != TAG_SECOND && tag != TAG_THIRD) || !unwrap(&in, tag)) return false;
    if (tag != TAG_FIRST && !unwrap(&in, TAG_FIRST)) return false;
    size_t count = 0;
    if (tag == TAG_FIRST) {
        for (Span value; in.at < in.end; count++) {
            if (!take_field(&in, TAG_FIRST, &value)) return false;
            key->is_binary = key->is_binary || !is_utf8(value);
        }
    } else if (tag == TAG_SECOND) {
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

static bool survey_records(Keys *all, Span data, const Py_buffer *places) {
    if (!add_slots(all)) return false;
    const uint8_t *place = places->buf;
    for (size_t row = 1; row <= (size_t)places->len / PLACE; row++, place += PLACE) {
        Span features, name, feature;
        if (!find_payload(place, &data, 1, &features) || !unwrap(&features, TAG_FIRST)) return false;
        while (features.at < features.end) {
            if (!take_entry(&features, &name, &feature)) return false;
            Key *key = find_key(all, name, head_of(name, data.end));
            if (!key || key->last_row == row || !survey_feature(key, feature)) return false;
            key->last_row = row;
        }
    }
    return true;
}

static PyObject *describe_keys(const Keys *all) {
    PyObject *result = PyDict_New();
    for (size_t at = 0; result && at < all->keys.size; at += sizeof(Key)) {
        const Key *key = (Key *)(all->keys.data + at);
        PyObject *name = text_or_bytes(key->key, true);
        PyObject *found =
            name ? Py_BuildValue("innnO", key->kinds, (Py_ssize_t)key->filled, (Py_ssize_t)key->empty,
                                 (Py_ssize_t)key->longest, key->is_binary ? Py_True : Py_False)
                 : NULL;
        if (!found || PyDict_SetItem(result, name, found) < 0) Py_CLEAR(result);
        Py_XDECREF(name);
        Py_XDECREF(found);
    }
    return result;
}

EXPORTED(survey_keys, args) {
    const uint8_t *data;
    Py_ssize_t size;
    Py_buffer places;
    if (!PyArg_ParseTuple(args, "y#y*", &data, &size, &places)) return NULL;
    Keys all = {0};
    bool regular;
    Py_BEGIN_ALLOW_THREADS
    regular = survey_records(&all, (Span){data, data + size}, &places);
    Py_END_ALLOW_THREADS
    PyObject *result = regular ? describe_keys(&all) : NULL;
    free(all.keys.data);
    free(all.slots);
    PyBuffer_Release(&places);
    if (result || (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_UnicodeDecodeError))) return result;
    PyErr_Clear();
    Py_RETURN_NONE;
}
