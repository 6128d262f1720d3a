/* Searching text many bytes at a time: with SSE2 where there is such, and else a word at a time. */
#pragma once

#include "bytes.h"

/* In place of an escape character: a backslash that escapes anything, also outside quotes. */
enum { DUMP = 256 };

/* find_any gives a bit for each of the VECTOR bytes from `at` that is one of the four. */
#if defined(__SSE2__) && !defined(SHARDWRIGHT_PORTABLE)
#include <emmintrin.h>
enum { VECTOR = 16 };
static inline uint64_t find_any(const uint8_t *at, int a, int b, int c, int d) {
    __m128i bytes = _mm_loadu_si128((const __m128i *)at);
#define EQUAL(x) _mm_cmpeq_epi8(bytes, _mm_set1_epi8((char)(x)))
    return (uint64_t)_mm_movemask_epi8(
        _mm_or_si128(_mm_or_si128(EQUAL(a), EQUAL(b)), _mm_or_si128(EQUAL(c), EQUAL(d))));
}
#else
enum { VECTOR = 8 };
static inline uint64_t find_any(const uint8_t *at, int a, int b, int c, int d) {
    const uint64_t word = load64(at), ones = 0x0101010101010101, low = 0x7F * ones;
#define DIFFERS(x) ((((word ^ ones * (uint8_t)(x)) & low) + low) | (word ^ ones * (uint8_t)(x)))
    uint64_t found = ~(DIFFERS(a) & DIFFERS(b) & DIFFERS(c) & DIFFERS(d)) & ~low;
    return (found >> 7) * 0x0102040810204080 >> 56;
}
#endif

static inline uint64_t find_byte(const uint8_t *at, int byte) { return find_any(at, byte, byte, byte, byte); }

/* Whether the text is one of those that are packed, each as its length in four bytes and then its bytes. */
static inline bool is_among(Span packed, const uint8_t *text, size_t size) {
    for (size_t each; span_size(packed) >= 4; packed.at += 4 + each) {
        if ((each = load32(packed.at)) > span_size(packed) - 4) break;
        if (each == size && memcmp(packed.at + 4, text, size) == 0) return true;
    }
    return false;
}
