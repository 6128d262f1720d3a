/* A hash table of byte strings, to count them and to look them up. */
#include "bytes.h"

typedef struct {
    Strings tokens;
    uint8_t *slots; /* uint32, and a power of two of them. Each holds a token's place plus one, or zero. */
    size_t size;
    uint64_t seed;
} Table;

/* The token's slot, or the free one where it would go. NULL if the table is not sound. */
static inline uint8_t *slot_of(const Table *table, const Strings *strings, size_t place) {
    Span token, known;
    if (table->tokens.count >= UINT32_MAX || !string_at(strings, place, &token)) return NULL;
    uint64_t head = head_of(token, strings->values.end), hash = stir(folded(token, head, table->seed)) >> 32;
    for (size_t tried = 0; tried < table->size; tried++) {
        uint8_t *slot = table->slots + 4 * ((hash + tried) & (table->size - 1));
        if (!load32(slot)) return slot;
        if (!string_at(&table->tokens, load32(slot) - 1, &known)) break;
        if (head_of(known, table->tokens.values.end) == head && has_same_rest(known, token)) return slot;
    }
    return NULL;
}

static HOT bool add_all(const Table table, const uint8_t *counts, uint8_t *sums) {
    for (size_t i = 0; i < table.tokens.count; i++) {
        uint64_t count = load64(counts + 8 * i);
        if (!count) continue;
        uint8_t *slot = slot_of(&table, &table.tokens, i);
        if (!slot) return false;
        if (!load32(slot)) store32(slot, (uint32_t)i + 1);
        uint8_t *sum = sums + 8 * (size_t)(load32(slot) - 1);
        store64(sum, load64(sum) + count);
    }
    return true;
}

EXPORTED(add_tokens, args) {
    VIEW slots = {0}, values = {0}, offsets = {0}, counts = {0}, sums = {0};
    unsigned long long seed;
    if (!PyArg_ParseTuple(args, "(w*Ky*y*)y*w*", &slots, &seed, &values, &offsets, &counts, &sums))
        return NULL;
    Table table = {strings_of(&values, &offsets), slots.buf, (size_t)slots.len / 4, seed};
    bool fits = counts.len == sums.len && (size_t)sums.len / 8 == table.tokens.count;
    WITHOUT_GIL(fits = fits && add_all(table, counts.buf, sums.buf));
    return fits ? Py_NewRef(Py_None) : refuse("the tokens do not fit their buffers");
}

static HOT bool find_all(const Table table, const Strings sought, uint8_t *places) {
    for (size_t i = 0; i < sought.count; i++) {
        const uint8_t *slot = slot_of(&table, &sought, i);
        if (!slot) return false;
        store64(places + 8 * i, (uint64_t)load32(slot) - 1);
    }
    return true;
}

EXPORTED(find_tokens, args) {
    VIEW slots = {0}, values = {0}, offsets = {0}, sought_values = {0}, sought_offsets = {0}, places = {0};
    unsigned long long seed;
    if (!PyArg_ParseTuple(args, "(y*Ky*y*)y*y*w*", &slots, &seed, &values, &offsets, &sought_values,
                          &sought_offsets, &places))
        return NULL;
    Table table = {strings_of(&values, &offsets), slots.buf, (size_t)slots.len / 4, seed};
    Strings sought = strings_of(&sought_values, &sought_offsets);
    bool fits = (size_t)places.len / 8 == sought.count;
    WITHOUT_GIL(fits = fits && find_all(table, sought, places.buf));
    return fits ? Py_NewRef(Py_None) : refuse("the tokens do not fit their buffers");
}

/* Counts each of a dictionary's int32 indices in `by_index`, or with `out` gives its number there. The last
 * number is for missing values. Without `validity` there are none. */
static bool visit_all(const uint8_t *indices, const uint8_t *validity, size_t first, size_t count,
                      uint8_t *by_index, size_t size, uint8_t *out) {
    for (size_t i = 0, at = first; i < count; i++, at++) {
        size_t present = validity ? -(size_t)(validity[at / 8] >> at % 8 & 1) : SIZE_MAX;
        size_t index = load32(indices + 4 * at) & present;
        if (present & (index >= size)) return false;
        uint8_t *number = by_index + 8 * (index | (size & ~present));
        out ? store64(out + 8 * i, load64(number)) : store64(number, load64(number) + 1);
    }
    return true;
}

EXPORTED(visit_indices, args) {
    VIEW indices = {0}, validity = {0}, by_index = {0}, out = {0};
    Py_ssize_t first, count;
    if (!PyArg_ParseTuple(args, "(y*z*nn)w*|w*", &indices, &validity, &first, &count, &by_index, &out))
        return NULL;
    size_t end = (size_t)first + (size_t)count, size = (size_t)by_index.len / 8 - 1;
    bool fits = first >= 0 && count >= 0 && by_index.len >= 8 && end <= (size_t)indices.len / 4 &&
                (!validity.buf || (end + 7) / 8 <= (size_t)validity.len) &&
                (!out.buf || out.len / 8 == count);
    if (fits) {
        WITHOUT_GIL(fits = visit_all(indices.buf, validity.buf, first, count, by_index.buf, size, out.buf));
    }
    return fits ? Py_NewRef(Py_None) : refuse("the indices do not fit their dictionary");
}
