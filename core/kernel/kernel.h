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
enum { FRAME_HEADER = 12, FRAME_FOOTER = 4, FRAME_BYTES = FRAME_HEADER + FRAME_FOOTER };

/* A function of the module. module.c lists them all, and _kernel.pyi says what each does. */
#define EXPORTED(name, argument) PyObject *py_##name(PyObject *Py_UNUSED(module), PyObject *argument)

/* Variables that are let go as they leave their scope, so that a function may return at any point. */
#define SCOPED(release) __attribute__((cleanup(release)))
#define VIEW SCOPED(PyBuffer_Release) Py_buffer /* It must start as {0}, since parsing may not reach it. */
#define MEMORY SCOPED(free_memory)
#define REFERENCE SCOPED(drop_reference) PyObject

static inline void free_memory(void *variable) { free(*(void **)variable); }
static inline void drop_reference(PyObject **variable) { Py_XDECREF(*variable); }

/* Other threads run meanwhile, so the statement must neither touch Python nor return. */
#define WITHOUT_GIL(...) Py_BEGIN_ALLOW_THREADS __VA_ARGS__; Py_END_ALLOW_THREADS

/* Raises ValueError, for arguments that do not fit one another. */
static inline PyObject *refuse(const char *why) { return PyErr_Format(PyExc_ValueError, "%s", why); }

/* Gives None, for input that is left to Python. So is text that is not valid, but any other error stands. */
static inline PyObject *decline(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_UnicodeError)) return NULL;
    PyErr_Clear();
    Py_RETURN_NONE;
}

/* Takes over the reference to the item, which is NULL if it could not be made. */
static inline bool add_to(PyObject *list, PyObject *item) {
    REFERENCE *owned = item;
    return list && owned && PyList_Append(list, owned) == 0;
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
static inline size_t count_bits(uint64_t bits) { return (size_t)__builtin_popcountll(bits); }

enum { CACHE_LINE = 64, AHEAD = 4, MOST_PREFETCHED = 1024 };

/* Only a hint, so the place need not lie within the buffer. */
static inline void prefetch_lines(const uint8_t *buffer, size_t offset, size_t size) {
    for (size_t at = 0; at < size && at < MOST_PREFETCHED; at += CACHE_LINE) {
        __builtin_prefetch((const void *)((uintptr_t)buffer + offset + at));
    }
}
