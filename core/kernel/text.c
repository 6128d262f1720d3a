/* Passes over text that need no cells: weighing its encoding and backslashes, and sorting key-value pairs. */
#include "names.h"
#include "text.h"

EXPORTED(is_utf8, args) {
    VIEW view = {0};
    bool is_valid;
    if (!PyArg_ParseTuple(args, "y*", &view)) return NULL;
    WITHOUT_GIL(is_valid = is_utf8(span_of(&view)));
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
    VIEW view = {0};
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
    return PyLong_FromLong(signs);
}

/* A value in a line. `next` leads to the next value of the same key; 0 ends the chain. */
typedef struct {
    uint32_t start, size, next;
} Value;

typedef struct {
    const uint8_t *data;
    size_t size;
    int between, after_key;
    Names keys;
    uint32_t *firsts, *lasts; /* Of each key, the ends of its chain in this line. */
    Buffer values;
    uint8_t *seen; /* Of each key, whether it was repeated; then whether some key was unknown. */
} Pairs;

static void free_pairs(Pairs *p) {
    free_names(&p->keys), free(p->firsts), free(p->lasts), free(p->values.data);
}

/* Each name is followed by the byte `between`. */
static bool add_keys(Pairs *p, Span names) {
    for (const uint8_t *end; (end = memchr(names.at, p->between, span_size(names))); names.at = end + 1) {
        if (!add_name(&p->keys, NULL, (Span){names.at, end}, sizeof(Name))) return false;
    }
    return (p->firsts = calloc(p->keys.count + 1, 4)) && (p->lasts = calloc(p->keys.count + 1, 4));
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
    memset(p->firsts, 0, p->keys.count * sizeof *p->firsts);
    const uint8_t *limit = p->data + p->size;
    for (uint32_t count = 0; at < end; at++) {
        size_t start = at, key_end = at = next_separator(p, at, end);
        if (at == end || p->data[at] == p->between) {
            if (at > start) return (int64_t)start + 1;
            continue;
        }
        if ((at = next_separator(p, at + 1, end)) < end && p->data[at] != p->between)
            return (int64_t)start + 1;
        const Name *name = find_name(&p->keys, NULL, span_at(p->data + start, key_end - start), limit);
        if (!name) p->seen[p->keys.count] = 1;
        if (!name || at == key_end + 1) continue;
        if (!reserve(&p->values, (++count + 1) * sizeof(Value))) return -1;
        Value *values = (Value *)p->values.data;
        size_t key = name->number;
        values[count] = (Value){(uint32_t)key_end + 1, (uint32_t)(at - key_end - 1), 0};
        if (p->firsts[key]) values[p->lasts[key]].next = count, p->seen[key] = 1;
        else p->firsts[key] = count;
        p->lasts[key] = count;
    }
    return 0;
}

/* Writes no more than the line's length and one byte for each key, and may touch 16 bytes beyond. */
static size_t write_cells(const Pairs *p, uint8_t *text, size_t used, uint8_t *edges) {
    const Value *values = (Value *)p->values.data;
    for (size_t key = 0; key < p->keys.count; key++) {
        store32(edges + 4 * key, (uint32_t)used);
        if (!p->firsts[key]) text[used++] = (uint8_t)p->after_key;
        for (uint32_t index = p->firsts[key]; index; index = values[index].next) {
            Value value = values[index];
            if (value.size <= 16 && p->size - value.start >= 16)
                memcpy(text + used, p->data + value.start, 16);
            else memcpy(text + used, p->data + value.start, value.size);
            used += value.size;
            text[used++] = (uint8_t)p->after_key;
        }
    }
    store32(edges + 4 * p->keys.count, (uint32_t)used);
    return used;
}

EXPORTED(arrange_pairs, args) {
    SCOPED(free_pairs) Pairs p = {0};
    VIEW data = {0}, spans = {0}, names = {0}, text = {0}, edges = {0}, faults = {0}, seen = {0};
    if (!PyArg_ParseTuple(args, "y*y*y*iiw*w*w*w*", &data, &spans, &names, &p.between, &p.after_key, &text,
                          &edges, &faults, &seen))
        return NULL;
    p.data = data.buf, p.size = (size_t)data.len, p.seen = seen.buf;
    if (!add_keys(&p, span_of(&names))) return PyErr_NoMemory();
    size_t rows = (size_t)spans.len / 8, row = 0, used = 0, width = p.keys.count;
    bool fits = data.len < INT32_MAX && text.len < INT32_MAX && (size_t)seen.len > width &&
                rows <= (size_t)faults.len / 4 && rows <= (size_t)edges.len / 4 / (width + 1);
    int64_t fault = 0;
    Py_BEGIN_ALLOW_THREADS
    for (const uint8_t *span = spans.buf; fits && fault >= 0 && row < rows; row++, span += 8) {
        size_t start = load32(span), end = (size_t)load32(span + 4) - 1; /* Before the line break. */
        if (start > end || end > p.size || end - start + width + 16 > (size_t)text.len - used) break;
        if ((fault = chain_values(&p, start, end))) memset(p.firsts, 0, width * sizeof *p.firsts);
        store32((uint8_t *)faults.buf + 4 * row, (uint32_t)fault);
        used = write_cells(&p, text.buf, used, (uint8_t *)edges.buf + 4 * row * (width + 1));
    }
    Py_END_ALLOW_THREADS
    if (fault < 0) return PyErr_NoMemory();
    return row < rows ? refuse("a span or a buffer is out of range") : PyLong_FromSize_t(used);
}
