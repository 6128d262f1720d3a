/* Passes over text that need no cells: weighing its encoding and backslashes, and sorting key-value pairs. */
#include "text.h"

EXPORTED(is_utf8, args) {
    Py_buffer view;
    bool is_valid;
    if (!PyArg_ParseTuple(args, "y*", &view)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    is_valid = !view.len || is_utf8((Span){view.buf, (const uint8_t *)view.buf + view.len});
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&view);
    return PyBool_FromLong(is_valid);
}

/* sources/formats/text/records.py says what these mean. */
enum { NULLS = 1, IN_TEXT = 2, AT_EDGES = 4, AT_BREAKS = 8, STRAY = 16 };

/* Whether only spaces lie between `at` and the edge of its cell, going by `step`. */
static bool is_at_edge(const uint8_t *data, size_t size, size_t at, int step, int delimiter) {
    while (at < size && data[at] == ' ' && delimiter != ' ') at += (size_t)step;
    return at >= size || data[at] == delimiter || data[at] == '\n' || data[at] == '\r';
}

EXPORTED(weigh_backslashes, args) {
    Py_buffer view;
    int delimiter, quote, signs = 0;
    if (!PyArg_ParseTuple(args, "y*ii", &view, &delimiter, &quote)) return NULL;
    const uint8_t *data = view.buf, *found;
    size_t size = (size_t)view.len;
    Py_BEGIN_ALLOW_THREADS
    for (size_t at = 0; at < size && (found = memchr(data + at, '\\', size - at)); at += 2) {
        at = (size_t)(found - data);
        int next = at + 1 < size ? data[at + 1] : 0;
        if (next == 'N' && is_at_edge(data, size, at - 1, -1, delimiter) &&
            is_at_edge(data, size, at + 2, 1, delimiter))
            signs |= NULLS;
        else if (next == '\n' || next == '\r') signs |= AT_BREAKS;
        else if (at + 1 < size && (next == delimiter || next == quote)) signs |= AT_EDGES;
        else signs |= next && strchr("\\'\"0bfnrtv", next) ? IN_TEXT : STRAY;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&view);
    return PyLong_FromLong(signs);
}

/* A value in a line. `next` leads to the next value of the same key; 0 ends the chain. */
typedef struct {
    uint32_t start, size, next;
} Value;

typedef struct {
    const uint8_t *data, *names; /* Each name is followed by the byte `between`. */
    size_t size, width, slot_mask, value_room;
    int between, after_key;
    uint32_t *name_starts, *slots, *firsts, *lasts; /* Slots hold a key's index plus one. */
    Value *values;
    uint8_t *seen; /* Of each key, whether it was repeated; then whether some key was unknown. */
} Pairs;

static bool is_key(const Pairs *p, size_t key, const uint8_t *text, size_t size) {
    return p->name_starts[key + 1] - p->name_starts[key] - 1 == size &&
           memcmp(p->names + p->name_starts[key], text, size) == 0;
}

static uint32_t *slot_of(const Pairs *p, const uint8_t *text, size_t size) {
    size_t slot = 0;
    for (size_t i = 0; i < size; i++) slot = (slot + text[i]) * 0x9E3779B1 + (slot >> 15);
    while (p->slots[slot &= p->slot_mask] && !is_key(p, p->slots[slot] - 1, text, size)) slot++;
    return &p->slots[slot];
}

static bool index_names(Pairs *p, size_t names_size) {
    for (size_t at = 0; at < names_size; at++) p->width += p->names[at] == p->between;
    for (p->slot_mask = 7; p->slot_mask < 4 * p->width;) p->slot_mask = 2 * p->slot_mask + 1;
    p->name_starts = calloc(3 * p->width + p->slot_mask + 2, sizeof(uint32_t));
    if (!p->name_starts) return false;
    p->firsts = p->name_starts + p->width + 1, p->lasts = p->firsts + p->width,
    p->slots = p->lasts + p->width;
    for (size_t at = 0, key = 0; at < names_size; at++) {
        if (p->names[at] != p->between) continue;
        size_t start = p->name_starts[key];
        p->name_starts[++key] = (uint32_t)at + 1;
        *slot_of(p, p->names + start, at - start) = (uint32_t)key;
    }
    return true;
}

static inline size_t next_separator(const Pairs *p, size_t at, size_t end) {
    for (; at < end && p->size - at >= VECTOR; at += VECTOR) {
        uint64_t found = find_any(p->data + at, p->between, p->after_key, p->between, p->after_key);
        if (found) return (at += lowest_bit(found)) < end ? at : end;
    }
    while (at < end && p->data[at] != p->between && p->data[at] != p->after_key) at++;
    return at < end ? at : end;
}

/* Chains a line's values by key. Returns 0, the place plus one of a pair that is not one, or -1 if memory ran
 * out. */
static int64_t chain_values(Pairs *p, size_t at, size_t end) {
    memset(p->firsts, 0, p->width * sizeof *p->firsts);
    for (uint32_t count = 0; at < end; at++) {
        size_t start = at, key_end = at = next_separator(p, at, end);
        if (at == end || p->data[at] == p->between) {
            if (at > start) return (int64_t)start + 1;
            continue;
        }
        if ((at = next_separator(p, at + 1, end)) < end && p->data[at] != p->between)
            return (int64_t)start + 1;
        size_t key = *slot_of(p, p->data + start, key_end - start);
        if (!key--) p->seen[p->width] = 1;
        if (key >= p->width || at == key_end + 1) continue;
        if (++count >= p->value_room) {
            Value *more = realloc(p->values, (p->value_room = 2 * (size_t)count) * sizeof *more);
            if (!more) return -1;
            p->values = more;
        }
        p->values[count] = (Value){(uint32_t)key_end + 1, (uint32_t)(at - key_end - 1), 0};
        if (p->firsts[key]) p->values[p->lasts[key]].next = count, p->seen[key] = 1;
        else p->firsts[key] = count;
        p->lasts[key] = count;
    }
    return 0;
}

/* Writes no more than the line's length and one byte for each key, and may touch 16 bytes beyond. */
static size_t write_cells(const Pairs *p, uint8_t *text, size_t used, uint8_t *edges) {
    for (size_t key = 0; key < p->width; key++) {
        store32(edges + 4 * key, (uint32_t)used);
        if (!p->firsts[key]) text[used++] = (uint8_t)p->after_key;
        for (uint32_t index = p->firsts[key]; index; index = p->values[index].next) {
            Value value = p->values[index];
            if (value.size <= 16 && p->size - value.start >= 16)
                memcpy(text + used, p->data + value.start, 16);
            else memcpy(text + used, p->data + value.start, value.size);
            used += value.size;
            text[used++] = (uint8_t)p->after_key;
        }
    }
    store32(edges + 4 * p->width, (uint32_t)used);
    return used;
}

EXPORTED(arrange_pairs, args) {
    Pairs p = {0};
    Py_buffer data, spans, names, text, edges, faults, seen;
    if (!PyArg_ParseTuple(args, "y*y*y*iiw*w*w*w*", &data, &spans, &names, &p.between, &p.after_key, &text,
                          &edges, &faults, &seen))
        return NULL;
    p.data = data.buf, p.size = (size_t)data.len, p.names = names.buf, p.seen = seen.buf;
    size_t rows = (size_t)spans.len / 8, row = 0, used = 0;
    int64_t fault = index_names(&p, (size_t)names.len) ? 0 : -1;
    bool fits = data.len < INT32_MAX && text.len < INT32_MAX && (size_t)seen.len > p.width &&
                rows <= (size_t)faults.len / 4 && rows <= (size_t)edges.len / 4 / (p.width + 1);
    Py_BEGIN_ALLOW_THREADS
    for (; fits && fault >= 0 && row < rows; row++) {
        size_t start = load32((uint8_t *)spans.buf + 8 * row),
               end = load32((uint8_t *)spans.buf + 8 * row + 4);
        if (start > end || end > p.size || end - start + p.width + 16 > (size_t)text.len - used) break;
        if ((fault = chain_values(&p, start, end))) memset(p.firsts, 0, p.width * sizeof *p.firsts);
        store32((uint8_t *)faults.buf + 4 * row, (uint32_t)fault);
        used = write_cells(&p, text.buf, used, (uint8_t *)edges.buf + 4 * row * (p.width + 1));
    }
    Py_END_ALLOW_THREADS
    free(p.name_starts), free(p.values);
    RELEASE(&data, &spans, &names, &text, &edges, &faults, &seen);
    if (fault < 0) return PyErr_NoMemory();
    if (row < rows) return PyErr_Format(PyExc_ValueError, "a span or a buffer is out of range");
    return PyLong_FromSize_t(used);
}
