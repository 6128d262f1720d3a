/* A hash table of byte strings, to count them and to look them up. */
#include "bytes.h"

typedef struct {
    Py_buffer slots; /* uint32, and a power of two of them. Each holds a token's place plus one, or zero. */
    unsigned long long seed;
    Strings tokens;
} Table;

static inline uint64_t stir(uint64_t hash) {
    hash = (hash ^ hash >> 32) * SPREAD;
    return (hash ^ hash >> 29) * SPREAD;
}

/* The token's slot, or the free one where it would go. NULL if the table is not sound. */
static inline uint8_t *slot_of(const Table *table, Span token, const uint8_t *limit) {
    size_t size = span_size(token), mask = (size_t)table->slots.len / 4 - 1;
    uint64_t head = head_of(token, limit), hash = stir(head + table->seed * (size + 1));
    for (size_t at = 8; at < size; at += 8)
        hash = stir(hash + head_of((Span){token.at + at, token.end}, limit));
    for (size_t tried = 0; tried <= mask; tried++) {
        uint8_t *slot = (uint8_t *)table->slots.buf + 4 * (((hash >> 32) + tried) & mask);
        Span known;
        if (!load32(slot)) return slot;
        if (!string_at(&table->tokens, load32(slot) - 1, &known)) break;
        if (span_size(known) == size && head_of(known, limit_of(&table->tokens)) == head &&
            (size <= 8 || !memcmp(known.at, token.at, size))) {
            return slot;
        }
    }
    return NULL;
}

static bool add_all(const Table table, const uint8_t *counts, uint8_t *sums) {
    for (size_t i = 0; i < count_of(&table.tokens); i++) {
        Span token;
        uint8_t *slot;
        uint64_t count = load64(counts + 8 * i);
        if (!count) continue;
        if (!string_at(&table.tokens, i, &token)) return false;
        if (!(slot = slot_of(&table, token, limit_of(&table.tokens)))) return false;
        if (!load32(slot)) store32(slot, (uint32_t)i + 1);
        uint8_t *sum = sums + 8 * (size_t)(load32(slot) - 1);
        store64(sum, load64(sum) + count);
    }
    return true;
}

static bool find_all(const Table table, const Strings sought, uint8_t *places) {
    for (size_t i = 0; i < count_of(&sought); i++) {
        Span token;
        const uint8_t *slot;
        if (!string_at(&sought, i, &token) || !(slot = slot_of(&table, token, limit_of(&sought))))
            return false;
        store64(places + 8 * i, (uint64_t)load32(slot) - 1);
    }
    return true;
}

/* A dictionary's int32 indices. */
typedef struct {
    Py_buffer indices, validity; /* Without validity, none is missing. */
    Py_ssize_t first;
} Codes;

/* Counts each index in `by_index`, or with `out` gives its number there. The last is for missing values. */
static inline bool visit_all(const Codes codes, size_t count, uint8_t *by_index, size_t size, uint8_t *out) {
    const uint8_t *indices = codes.indices.buf, *validity = codes.validity.buf;
    for (size_t i = 0, at = (size_t)codes.first; i < count; i++, at++) {
        size_t present = validity ? -(size_t)(validity[at / 8] >> at % 8 & 1) : SIZE_MAX;
        size_t index = load32(indices + 4 * at) & present;
        if (present & (index >= size)) return false;
        uint8_t *number = by_index + 8 * (index | (size & ~present));
        out ? store64(out + 8 * i, load64(number)) : store64(number, load64(number) + 1);
    }
    return true;
}

EXPORTED(visit_indices, args) {
    Codes codes;
    Py_ssize_t count;
    Py_buffer by_index, out = {0};
    if (!PyArg_ParseTuple(args, "y*z*nnw*|w*", &codes.indices, &codes.validity, &codes.first, &count,
                          &by_index, &out)) {
        return NULL;
    }
    size_t end = (size_t)codes.first + (size_t)count, size = (size_t)by_index.len / 8 - 1;
    bool done = codes.first >= 0 && count >= 0 && by_index.len >= 8 && end <= (size_t)codes.indices.len / 4 &&
                (!codes.validity.buf || (end + 7) / 8 <= (size_t)codes.validity.len) &&
                (!out.buf || out.len / 8 == count);
    Py_BEGIN_ALLOW_THREADS
    done = done && visit_all(codes, (size_t)count, by_index.buf, size, out.buf);
    Py_END_ALLOW_THREADS
    RELEASE(&codes.indices, &codes.validity, &by_index, &out);
    return none_if(done, "the indices do not fit their dictionary");
}

static bool is_sound(const Table *table) {
    return table->slots.len >= 4 && count_of(&table->tokens) < UINT32_MAX;
}

EXPORTED(add_tokens, args) {
    Table table;
    Py_buffer counts, sums;
    if (!PyArg_ParseTuple(args, "w*Ky*y*y*w*", &table.slots, &table.seed, &table.tokens.values,
                          &table.tokens.offsets, &counts, &sums)) {
        return NULL;
    }
    bool done = is_sound(&table) && counts.len == sums.len && (size_t)sums.len / 8 == count_of(&table.tokens);
    Py_BEGIN_ALLOW_THREADS
    done = done && add_all(table, counts.buf, sums.buf);
    Py_END_ALLOW_THREADS
    RELEASE(&table.slots, &table.tokens.values, &table.tokens.offsets, &counts, &sums);
    return none_if(done, "the tokens do not fit their buffers");
}

EXPORTED(find_tokens, args) {
    Table table;
    Strings sought;
    Py_buffer places;
    if (!PyArg_ParseTuple(args, "y*Ky*y*y*y*w*", &table.slots, &table.seed, &table.tokens.values,
                          &table.tokens.offsets, &sought.values, &sought.offsets, &places)) {
        return NULL;
    }
    bool done = is_sound(&table) && (size_t)places.len / 8 == count_of(&sought);
    Py_BEGIN_ALLOW_THREADS
    done = done && find_all(table, sought, places.buf);
    Py_END_ALLOW_THREADS
    RELEASE(&table.slots, &table.tokens.values, &table.tokens.offsets);
    RELEASE(&sought.values, &sought.offsets, &places);
    return none_if(done, "the tokens do not fit their buffers");
}
