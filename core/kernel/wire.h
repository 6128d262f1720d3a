/* An Example's entries, as decode.c takes them and as encode.c and gather.c write them.
 *
 * An Example is 0a LENGTH and then its entries. An entry is:
 *
 *     0a LENGTH  0a LENGTH key  12 LENGTH  KIND LENGTH  items
 *
 * where the items are one packed field (0a LENGTH values) of numbers, or one such field for each
 * bytes value. In a short entry every length fits a byte, so all but its value follows from its column
 * and the value's size. A compact record leaves all that out. core/example/encode.py has its layout.
 */
#pragma once

#include "bytes.h"

enum { TAG_FIRST = 0x0a, TAG_SECOND = 0x12 };
enum { BYTES_LIST = 0x0a, FLOAT_LIST = 0x12, INT64_LIST = 0x1a }; /* Their tags in a Feature. */
enum { SHORT_ENTRY = 129, HEAD_BYTES = 10, SHORT_KEY = 92, COPY = 16, SHORT_REACH = 2 * SHORT_ENTRY };
enum { COMPACT_HEADER = 8, LEAST_KEPT = 52, STATE_SHORT = 0x80, STATE_WHOLE = 0xff };

/* A short entry's bytes up to its value, as they are for an empty one. */
typedef struct {
    size_t size;
    uint64_t after_key;
    uint8_t to_key_end[4 + SHORT_KEY];
} Head;

static inline void make_head(Head *head, const uint8_t *key, size_t key_size, int kind) {
    if (key_size > SHORT_KEY) key_size = 0; /* Such a column has no short entries. */
    head->size = HEAD_BYTES + key_size;
    head->after_key = UINT64_C(0x000a02000412) | (uint64_t)kind << 16;
    store32(head->to_key_end, (uint32_t)(0x0a000a | key_size << 24));
    memcpy(head->to_key_end + 4, key, key_size);
}

/* Returns where the value goes. */
static inline uint8_t *put_head(const Head *head, uint8_t *out, size_t value_size) {
    size_t size = head->size;
    uint64_t after_key = head->after_key;
    memcpy(out, head->to_key_end, COPY);
    if (size > COPY + 6) {
        memcpy(out + COPY, head->to_key_end + COPY, COPY);
        if (size > 2 * COPY + 6) memcpy(out, head->to_key_end, sizeof head->to_key_end);
    }
    out[1] = (uint8_t)(size + value_size - 2);
    store64(out + size - 6, after_key + value_size * UINT64_C(0x010001000100));
    return out + size;
}

/* The next state and value of a compact record, and where their entry goes. */
typedef struct {
    const Head *head;
    const uint8_t *state, *value;
    uint8_t *entry;
} Cursor;

/* Goes on up to `states_end` or a whole entry. For each state, even a wrong one, it reads and writes less
 * than SHORT_REACH bytes. An absent value is written and then not stepped over, which saves a branch. */
static HOT __attribute__((unused)) void put_short_entries(Cursor *cursor, const uint8_t *states_end) {
    Cursor at = *cursor;
    for (; at.state < states_end; at.state++, at.head++) {
        ptrdiff_t state = (int8_t)*at.state; /* Negative for a value that is there. */
        size_t size = (size_t)state & (STATE_SHORT - 1);
        size_t whole = (at.head->size + size) & (size_t)(state >> 7);
        uint8_t *to = put_head(at.head, at.entry, size);
        memcpy(to, at.value, COPY);
        if (size > COPY) {
            if (*at.state == STATE_WHOLE) break;
            for (size_t done = COPY; done < size; done += COPY) memcpy(to + done, at.value + done, COPY);
        }
        at.value += size, at.entry += whole;
    }
    *cursor = at;
}

static inline size_t varint_size(uint64_t value) { return (highest_bit(value | 1) * 9 + 73) / 64; }

/* May touch up to 8 bytes past what it writes. */
static inline uint8_t *put_varint(uint8_t *out, uint64_t value) {
    if (value >> 56) {
        for (; value >= 0x80; value >>= 7) *out++ = (uint8_t)(value | 0x80);
        *out++ = (uint8_t)value;
        return out;
    }
    size_t size = varint_size(value);
    value = (value & 0x000000000fffffff) | (value & 0x00fffffff0000000) << 4;
    value += 3 * (value & 0x0fffc0000fffc000); /* Adding a part to itself moves it up. */
    value += value & 0x3f803f803f803f80;
    store64(out, value | UINT64_C(0x0080808080808080) >> (64 - 8 * size));
    return out + size;
}

static inline uint8_t *put_field(uint8_t *out, int tag, size_t length) {
    *out = (uint8_t)tag;
    return put_varint(out + 1, length);
}

static inline size_t field_size(size_t length) { return 1 + varint_size(length) + length; }

/* These take fields from the front of a span, and never read beyond it. */
static inline bool take_varint(Span *in, int most_bytes, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 7 * most_bytes && in->at < in->end; shift += 7) {
        uint8_t byte = *in->at++;
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80) return shift < 63 || byte < 2;
    }
    return false;
}

static inline bool take_field(Span *in, uint8_t tag, Span *content) {
    if (span_size(*in) < 2 || in->at[0] != tag) return false;
    uint64_t size = in->at[1];
    if (size < 0x80) {
        in->at += 2;
    } else {
        in->at++;
        if (!take_varint(in, 5, &size)) return false;
    }
    if (size > span_size(*in)) return false;
    *content = (Span){in->at, in->at + size};
    in->at += size;
    return true;
}

/* Replaces a message with the content of its only field. An empty message stays empty. */
static inline bool unwrap(Span *message, uint8_t tag) {
    Span in = *message;
    return in.at == in.end || (take_field(&in, tag, message) && in.at == in.end);
}

static inline bool take_entry(Span *features, Span *key, Span *feature) {
    Span entry;
    return take_field(features, TAG_FIRST, &entry) && take_field(&entry, TAG_FIRST, key) &&
           take_field(&entry, TAG_SECOND, feature) && entry.at == entry.end;
}

/* A place is three int64s: the number of a buffer, and where a payload starts and ends in it. */
enum { PLACE = 24 };

static inline bool find_payload(const uint8_t *place, const Span *buffers, size_t count, Span *payload) {
    return load64(place) < count &&
           take_part(buffers[load64(place)], load64(place + 8), load64(place + 16), payload);
}
