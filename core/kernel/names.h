/* A hash table of things that are found by their name. It owns them, and needs no GIL. */
#pragma once

#include "bytes.h"

/* The first member of whatever a table holds. */
typedef struct {
    Span text;
    uint64_t head;
    const void *scope; /* Equal texts in two scopes are two names. */
    size_t number;     /* How many were added before it. */
} Name;

typedef struct {
    Buffer in_order;
    Name **slots;
    size_t count, mask;
} Names;

static inline void *name_at(const Names *names, size_t number) {
    return ((Name **)names->in_order.data)[number];
}

/* The name's slot, or the free one where it would go. Addresses make the seed, which no file can foresee. */
static inline Name **slot_of_name(const Names *names, const void *scope, Span text, const uint8_t *limit) {
    uint64_t head = head_of(text, limit), word = folded(text, head, (uintptr_t)scope + (uintptr_t)names);
    for (size_t slot = (word ^ word >> 32) * SPREAD >> 40;; slot++) {
        Name **found = &names->slots[slot & names->mask], *name = *found;
        if (!name || (name->head == head && name->scope == scope && has_same_rest(name->text, text))) {
            return found;
        }
    }
}

/* NULL if it is not there. Bytes up to `limit` may be read. */
static inline void *find_name(const Names *names, const void *scope, Span text, const uint8_t *limit) {
    return names->count ? *slot_of_name(names, scope, text, limit) : NULL;
}

/* Adds a struct of `size` bytes, which is zero but for its Name. NULL if memory ran out. */
static inline void *add_name(Names *names, const void *scope, Span text, size_t size) {
    Name *name = calloc(1, size + span_size(text));
    if (!name || !append(&names->in_order, &name, sizeof name)) return free(name), NULL;
    Span copy = span_at(memcpy((uint8_t *)name + size, text.at, span_size(text)), span_size(text));
    *name = (Name){copy, head_of(copy, copy.end), scope, names->count++};
    /* A small table is kept nearly empty, since each collision costs a mispredicted branch. */
    bool is_crowded = (names->count < 4096 ? 16 : 2) * names->count > names->mask;
    if (is_crowded) {
        free(names->slots);
        names->mask = names->mask << 1 | 255;
        if (!(names->slots = calloc(names->mask + 1, sizeof *names->slots))) return NULL;
    }
    for (size_t i = is_crowded ? 0 : name->number; i < names->count; i++) {
        Name *each = name_at(names, i);
        *slot_of_name(names, each->scope, each->text, each->text.end) = each;
    }
    return name;
}

static inline void free_names(Names *names) {
    for (size_t i = 0; i < names->count; i++) free(name_at(names, i));
    free(names->in_order.data), free(names->slots);
}
