/* Mixing and sorting keys. NumPy is several times slower at both. */
#include "bytes.h"

enum { FEW = 24, MOST_BITS = 11 }; /* The ends of so many buckets stay in the nearest cache. */

typedef struct {
    uint64_t key, index;
} Item;

static void insert_each(Item *items, size_t count) {
    for (size_t i = 1; i < count; i++) {
        Item item = items[i];
        size_t at = i;
        for (; at && items[at - 1].key > item.key; at--) items[at] = items[at - 1];
        items[at] = item;
    }
}

/* Sorts the items into buckets by the top bits of their range, and so on down, until few share a bucket. */
static void sort_roughly(Item *items, Item *spare, size_t count) {
    uint64_t least = UINT64_MAX, most = 0;
    for (size_t i = 0; i < count; i++) {
        least = items[i].key < least ? items[i].key : least;
        most = items[i].key > most ? items[i].key : most;
    }
    if (least >= most) return;
    int bits = bit_length(count) < MOST_BITS ? bit_length(count) : MOST_BITS;
    int shift = bit_length(most - least) > bits ? bit_length(most - least) - bits : 0;
    size_t buckets = (size_t)((most - least) >> shift) + 1;
    uint32_t ends[(1 << MOST_BITS) + 1];
    memset(ends, 0, (buckets + 1) * sizeof *ends);
    for (size_t i = 0; i < count; i++) ends[((items[i].key - least) >> shift) + 1]++;
    for (size_t i = 1; i < buckets; i++) ends[i] += ends[i - 1];
    for (size_t i = 0; i < count; i++) spare[ends[(items[i].key - least) >> shift]++] = items[i];
    memcpy(items, spare, count * sizeof *items);
    for (size_t i = 0, start = 0; i < buckets; start = ends[i++]) {
        if (ends[i] - start > FEW) sort_roughly(items + start, spare, ends[i] - start);
    }
}

EXPORTED(order_keys, args) {
    VIEW keys = {0}, order = {0}, scratch = {0};
    if (!PyArg_ParseTuple(args, "y*w*w*", &keys, &order, &scratch)) return NULL;
    size_t count = (size_t)keys.len / 8;
    if (order.len != keys.len || count > UINT32_MAX || (uintptr_t)scratch.buf % 8 ||
        count > (size_t)scratch.len / (2 * sizeof(Item)))
        return refuse("the buffers do not fit the keys");
    Item *items = scratch.buf;
    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0; i < count; i++) items[i] = (Item){load64((uint8_t *)keys.buf + 8 * i), i};
    sort_roughly(items, items + count, count);
    insert_each(items, count);
    for (size_t i = 0; i < count; i++) store64((uint8_t *)order.buf + 8 * i, items[i].index);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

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
