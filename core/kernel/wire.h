/* Takes protobuf fields from the front of a span of bytes, and never reads beyond it. */
#pragma once

#include "bytes.h"

enum { TAG_FIRST = 0x0a, TAG_SECOND = 0x12, TAG_THIRD = 0x1a };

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
