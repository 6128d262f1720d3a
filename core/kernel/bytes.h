/* Runs of bytes: borrowed, growing, in Arrow's layout, and as UTF-8. */
#pragma once

#include "kernel.h"

/* Bytes that lie in a buffer which something else owns. */
typedef struct {
    const uint8_t *at, *end;
} Span;

static const uint64_t SPREAD = 0x9e3779b97f4a7c15; /* Multiplying by it mixes bits upwards. */

static inline size_t span_size(Span span) { return (size_t)(span.end - span.at); }
static inline Span span_at(const void *at, size_t size) { return (Span){at, (const uint8_t *)at + size}; }
static inline Span span_of(const Py_buffer *view) { return span_at(view->len ? view->buf : "", view->len); }

/* Bytes `start` to `end` of the whole. False if they do not lie within it. */
static inline bool take_part(Span whole, uint64_t start, uint64_t end, Span *part) {
    if (start > end || end > span_size(whole)) return false;
    *part = (Span){whole.at + start, whole.at + end};
    return true;
}

/* A span's first 8 bytes, padded with zeros. Bytes up to `limit` may be read. */
static inline uint64_t head_of(Span span, const uint8_t *limit) {
    size_t size = span_size(span);
    if (size >= 8) return load64(span.at);
    if (limit - span.at >= 8) return load64(span.at) & ((UINT64_C(1) << 8 * size) - 1);
    uint64_t head = 0;
    memcpy(&head, span.at, size);
    return head;
}

/* Whether two spans with the same head are equal. */
static inline bool has_same_rest(Span one, Span other) {
    size_t size = span_size(one);
    return size == span_size(other) && (size <= 8 || !memcmp(one.at, other.at, size));
}

static inline uint64_t stir(uint64_t hash) {
    hash = (hash ^ hash >> 32) * SPREAD;
    return (hash ^ hash >> 29) * SPREAD;
}

/* A text with that head as one word, which still needs mixing to be a hash. */
static inline uint64_t folded(Span text, uint64_t head, uint64_t seed) {
    size_t size = span_size(text);
    uint64_t word = head + seed * (size + 1);
    for (size_t at = 8; at < size; at += 8)
        word = stir(word) + load64(text.at + (size - at < 8 ? size - 8 : at));
    return word;
}

static inline PyObject *text_or_bytes(Span value, bool as_text) {
    Py_ssize_t size = (Py_ssize_t)span_size(value);
    const char *data = (const char *)value.at;
    return as_text ? PyUnicode_DecodeUTF8(data, size, NULL) : PyBytes_FromStringAndSize(data, size);
}

/* Bytes that grow at their end. It needs no GIL. */
typedef struct {
    uint8_t *data;
    size_t size, capacity;
} Buffer;

static inline void free_buffer(Buffer *buffer) { free(buffer->data); }

static inline bool grow(Buffer *buffer, size_t more) {
    if (more > SIZE_MAX / 4 - buffer->size) return false;
    size_t capacity = 2 * (buffer->size + more) + 64;
    uint8_t *data = realloc(buffer->data, capacity);
    if (!data) return false;
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

static inline bool reserve(Buffer *buffer, size_t more) {
    return more < buffer->capacity - buffer->size || grow(buffer, more);
}

static inline bool append(Buffer *buffer, const void *from, size_t size) {
    if (!reserve(buffer, size)) return false;
    memcpy(buffer->data + buffer->size, from, size);
    buffer->size += size;
    return true;
}

/* Adds zeros up to that size. */
static inline bool pad(Buffer *buffer, size_t size) {
    if (size <= buffer->size) return true;
    if (!reserve(buffer, size - buffer->size)) return false;
    memset(buffer->data + buffer->size, 0, size - buffer->size);
    buffer->size = size;
    return true;
}

static inline PyObject *as_bytes(const Buffer *buffer) {
    return PyBytes_FromStringAndSize((char *)buffer->data, (Py_ssize_t)buffer->size);
}

/* Byte strings that lie one after another, with int64 offsets. */
typedef struct {
    Span values;
    const uint8_t *offsets;
    size_t count;
} Strings;

static inline Strings strings_of(const Py_buffer *values, const Py_buffer *offsets) {
    return (Strings){span_of(values), offsets->buf, offsets->len < 8 ? 0 : (size_t)offsets->len / 8 - 1};
}

static inline bool string_at(const Strings *all, size_t i, Span *string) {
    return i < all->count &&
           take_part(all->values, load64(all->offsets + 8 * i), load64(all->offsets + 8 * i + 8), string);
}

/* The size of the UTF-8 character at `at`, which is not ASCII, or 0 if there is none. */
static inline size_t character_size(const uint8_t *at, const uint8_t *end) {
    size_t size = *at < 0xC2 ? 0 : *at < 0xE0 ? 2 : *at < 0xF0 ? 3 : *at < 0xF5 ? 4 : 0;
    if (!size || (size_t)(end - at) < size) return 0;
    for (size_t i = 1; i < size; i++) {
        if ((at[i] & 0xC0) != 0x80) return 0;
    }
    /* These bounds keep out overlong forms, surrogates and all beyond U+10FFFF. */
    int least = *at == 0xE0 ? 0xA0 : *at == 0xF0 ? 0x90 : 0;
    int most = *at == 0xED ? 0x9F : *at == 0xF4 ? 0x8F : 0xFF;
    return at[1] >= least && at[1] <= most ? size : 0;
}

static inline bool is_utf8(Span in) {
    const uint64_t high = 0x8080808080808080;
    for (size_t size;;) {
        while (span_size(in) >= 32 &&
               !((load64(in.at) | load64(in.at + 8) | load64(in.at + 16) | load64(in.at + 24)) & high))
            in.at += 32;
        while (span_size(in) >= 8 && !(load64(in.at) & high)) in.at += 8;
        while (in.at < in.end && *in.at < 0x80) in.at++;
        if (in.at == in.end) return true;
        for (; in.at < in.end && *in.at >= 0x80; in.at += size) {
            if (!(size = character_size(in.at, in.end))) return false;
        }
    }
}
