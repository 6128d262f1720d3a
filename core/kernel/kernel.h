/* What the kernel's files share. It uses Python's limited API and links no other library. */
#pragma once

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernel needs a little-endian machine."
#endif

/* For a rare path, which must not take the registers of a hot loop. */
#define NO_INLINE __attribute__((noinline))

/* A hot loop stands alone. Where the loader can choose, it is also compiled for processors since 2013. */
#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12 && !defined(SHARDWRIGHT_PORTABLE)
#define HOT __attribute__((flatten, target_clones("arch=x86-64-v3", "default")))
#else
#define HOT NO_INLINE
#endif

/* A TFRecord is: length (8 bytes), its CRC (4), the payload, its CRC (4). */
enum { FRAME_HEADER = 12, FRAME_FOOTER = 4 };

/* A function of the module. module.c lists them all, and _kernel.pyi says what each does. */
#define EXPORTED(name, argument) PyObject *py_##name(PyObject *Py_UNUSED(module), PyObject *argument)

/* Releases buffers that were parsed from arguments. One that was left out must be zeroed. */
#define RELEASE(...) release_all((Py_buffer *[]){__VA_ARGS__, NULL})

static inline void release_all(Py_buffer **views) {
    while (*views) PyBuffer_Release(*views++);
}

/* The result of a function that returns nothing, and that raises ValueError unless its buffers fit. */
static inline PyObject *none_if(bool fits, const char *otherwise) {
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "%s", otherwise);
}

void crc32c_init(void);
uint32_t masked_crc32c(const uint8_t *data, size_t size);

/* Buffers from Python need not be aligned, so all wide access goes through memcpy. */
static inline uint32_t load32(const void *from) {
    uint32_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

static inline uint64_t load64(const void *from) {
    uint64_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

static inline void store32(void *to, uint32_t value) { memcpy(to, &value, sizeof value); }
static inline void store64(void *to, uint64_t value) { memcpy(to, &value, sizeof value); }

/* For a bit to be found, one must be set. */
static inline size_t lowest_bit(uint64_t bits) { return (size_t)__builtin_ctzll(bits); }
static inline size_t highest_bit(uint64_t bits) { return 63 - (size_t)__builtin_clzll(bits); }
static inline int bit_length(uint64_t bits) { return (int)highest_bit(bits) + 1; }

static inline size_t count_bits(uint64_t bits) {
    bits -= bits >> 1 & 0x5555555555555555;
    bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333);
    return (size_t)(((bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56);
}

enum { CACHE_LINE = 64, AHEAD = 4, MOST_PREFETCHED = 1024 };

/* Only a hint, so the place need not lie within the buffer. */
static inline void prefetch_line(const uint8_t *buffer, size_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)buffer + offset));
}

static inline void prefetch_lines(const uint8_t *buffer, size_t offset, size_t size) {
    for (size_t at = 0; at < size; at += CACHE_LINE) prefetch_line(buffer, offset + at);
}

/* For loops over scattered records, which ask for each AHEAD steps before they need it. */
static inline void prefetch_record(const uint8_t *buffer, const uint8_t *starts, const uint8_t *sizes,
                                   size_t index) {
    size_t start = (size_t)load64(starts + 8 * index), size = (size_t)load64(sizes + 8 * index);
    prefetch_lines(buffer, start, size < MOST_PREFETCHED ? size + CACHE_LINE : MOST_PREFETCHED);
}
