/* Mixing and sorting keys. NumPy is several times slower at both. */
#include "kernel.h"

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
    Py_buffer keys, order, scratch;
    if (!PyArg_ParseTuple(args, "y*w*w*", &keys, &order, &scratch)) return NULL;
    size_t count = (size_t)keys.len / 8;
    bool fits = order.len == keys.len && count <= UINT32_MAX && (uintptr_t)scratch.buf % 8 == 0 &&
                count <= (size_t)scratch.len / (2 * sizeof(Item));
    if (fits) {
        Item *items = scratch.buf;
        Py_BEGIN_ALLOW_THREADS
        for (size_t i = 0; i < count; i++) items[i] = (Item){load64((uint8_t *)keys.buf + 8 * i), i};
        sort_roughly(items, items + count, count);
        insert_each(items, count);
        for (size_t i = 0; i < count; i++) store64((uint8_t *)order.buf + 8 * i, items[i].index);
        Py_END_ALLOW_THREADS
    }
    RELEASE(&keys, &order, &scratch);
    return none_if(fits, "the buffers do not fit the keys");
}

static inline uint64_t mixed(uint64_t key) {
    key += 0x9e3779b97f4a7c15;
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9;
    key = (key ^ key >> 27) * 0x94d049bb133111eb;
    return key ^ key >> 31;
}

EXPORTED(mix_values, args) {
    Py_buffer keys, present, offsets, data;
    if (!PyArg_ParseTuple(args, "w*y*y*y*", &keys, &present, &offsets, &data)) return NULL;
    size_t count = (size_t)present.len;
    bool fits = (size_t)keys.len == 8 * count && offsets.len == keys.len + 8;
    const uint8_t *bytes = data.buf;
    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0; fits && i < count; i++) {
        uint64_t key = load64((uint8_t *)keys.buf + 8 * i), last = 0;
        const uint8_t *offset = (uint8_t *)offsets.buf + 8 * i;
        uint64_t at = load64(offset), end = load64(offset + 8);
        if (((uint8_t *)present.buf)[i]) {
            if (!(fits = at <= end && end <= (uint64_t)data.len)) break;
            key = mixed(key ^ (end - at + 1));
            for (; end - at >= 8; at += 8) key = mixed(key ^ load64(bytes + at));
            for (; at < end; at++) last = last << 8 | bytes[at];
        }
        store64((uint8_t *)keys.buf + 8 * i, mixed(key ^ last));
    }
    Py_END_ALLOW_THREADS
    RELEASE(&keys, &present, &offsets, &data);
    return none_if(fits, "the buffers do not fit the keys");
}

EXPORTED(mix_keys, args) {
    Py_buffer keys;
    if (!PyArg_ParseTuple(args, "w*", &keys)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0; i < (size_t)keys.len / 8; i++) {
        store64((uint8_t *)keys.buf + 8 * i, mixed(load64((uint8_t *)keys.buf + 8 * i)));
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&keys);
    Py_RETURN_NONE;
}
