/* Tells what the keys of many Examples hold, where there is no schema yet. As in decode.c, the bytes are not
 * trusted, and an unusual encoding gives None. */
#include "names.h"
#include "wire.h"

typedef struct {
    Name name;
    size_t last_row, filled, empty, longest; /* Rows count from 1. */
    int kinds;                               /* A bit for each of bytes, float and int64. */
    bool is_binary;
} Key;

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
