/* Copies scattered records into one run: as they are, or from their compact form back to frames. */
#include "wire.h"

/* Bounds are checked after so many states, so buffers need room to spare. */
enum { UNCHECKED = 64, REACH = UNCHECKED * SHORT_REACH };

typedef struct {
    const Head *heads;
    size_t count;
    uint32_t signature; /* 0 where records are copied as they are. */
} Columns;

/* False unless the values fill the entries exactly. */
static bool put_entries(const Columns *columns, const uint8_t *states, const uint8_t *values_end,
                        uint8_t *out, const uint8_t *end) {
    const uint8_t *states_end = states + columns->count;
    for (Cursor at = {columns->heads, states, states_end, out};;) {
        put_short_entries(&at, states_end - at.state > UNCHECKED ? at.state + UNCHECKED : states_end);
        if (at.value > values_end || at.entry > end) return false;
        if (at.state == states_end) return at.entry == end;
        if (*at.state != STATE_WHOLE) continue;
        Span rest = {at.value, values_end}, content;
        if (!take_field(&rest, TAG_FIRST, &content) || rest.at - at.value > end - at.entry) return false;
        memcpy(at.entry, at.value, (size_t)(rest.at - at.value));
        at.entry += rest.at - at.value, at.value = rest.at, at.state++, at.head++;
    }
}

/* REACH bytes after the record must be readable. */
static bool put_record(const Columns *columns, Span compact, uint8_t *out) {
    if (span_size(compact) < COMPACT_HEADER + columns->count + FRAME_FOOTER) return false;
    size_t length = load32(compact.at), width = 1;
    if (length < 2 || load32(compact.at + 4) != columns->signature) return false;
    while (varint_size(length - 1 - width) > width) width++;
    uint8_t *payload = out + FRAME_HEADER;
    store64(out, length);
    store32(out + 8, masked_crc32c(out, 8));
    uint8_t *entries = put_field(payload, TAG_FIRST, length - 1 - width);
    const uint8_t *footer = compact.end - FRAME_FOOTER;
    if (!put_entries(columns, compact.at + COMPACT_HEADER, footer, entries, payload + length)) return false;
    memcpy(payload + length, footer, FRAME_FOOTER);
    return true;
}

/* For one that lies too near the end of its buffer. */
static bool put_padded_record(const Columns *columns, Span compact, uint8_t *out) {
    size_t size = span_size(compact);
    uint8_t *copy = calloc(size + REACH, 1);
    bool done = copy && put_record(columns, (Span){memcpy(copy, compact.at, size), copy + size}, out);
    free(copy);
    return done;
}

/* Takes an int64 for the start and the size of each record in `data`. Goes on until `out` is full, and notes
 * where each record ends. Gives their count, or -1. */
static Py_ssize_t gather(const Columns *columns, Span data, Span starts, const uint8_t *sizes,
                         const Py_buffer *out, uint8_t *ends) {
    size_t i = 0, count = span_size(starts) / 8;
    for (uint64_t used = 0; i < count; i++) {
        size_t next = i + AHEAD < count ? 8 * (i + AHEAD) : 8 * i;
        prefetch_lines(data.at, load64(starts.at + next), load64(sizes + next) + CACHE_LINE);
        uint64_t start = load64(starts.at + 8 * i), size = load64(sizes + 8 * i);
        Span record;
        if (!take_part(data, start, start + size, &record)) return -1;
        if (columns->signature && size < COMPACT_HEADER) return -1;
        if (columns->signature) size = (uint64_t)load32(record.at) + FRAME_BYTES;
        bool is_compact = columns->signature && load32(record.at + 4);
        if (used + size + (is_compact ? REACH : 0) > (uint64_t)out->len) break;
        uint8_t *to = (uint8_t *)out->buf + used;
        if (is_compact) {
            bool has_room = data.end - record.end >= REACH;
            if (!(has_room ? put_record : put_padded_record)(columns, record, to)) return -1;
        } else {
            if (span_size(record) != size) return -1;
            memcpy(to, record.at, size);
        }
        store64(ends + 8 * i, used += size);
    }
    return (Py_ssize_t)i;
}

EXPORTED(gather, args) {
    PyObject *keys = NULL;
    uint32_t signature = 0;
    VIEW data = {0}, starts = {0}, sizes = {0}, out = {0}, ends = {0};
    if (!PyArg_ParseTuple(args, "(y*y*y*)w*w*|O!I", &data, &starts, &sizes, &out, &ends, &PyList_Type, &keys,
                          &signature))
        return NULL;
    Py_ssize_t count = keys ? PyList_Size(keys) : 0, done = -1;
    MEMORY Head *heads = calloc(count + 1, sizeof *heads);
    if (!heads) return PyErr_NoMemory();
    for (Py_ssize_t i = 0, size; i < count; i++) {
        const uint8_t *key;
        int kind;
        PyObject *pair = PyList_GetItem(keys, i);
        if (!pair || !PyArg_ParseTuple(pair, "y#i", &key, &size, &kind)) return NULL;
        make_head(&heads[i], key, size, kind);
    }
    Columns columns = {heads, count, signature};
    if (starts.len == sizes.len && starts.len <= ends.len) {
        WITHOUT_GIL(done = gather(&columns, span_of(&data), span_of(&starts), sizes.buf, &out, ends.buf));
    }
    return done < 0 ? refuse("a record does not fit its buffer or its columns") : PyLong_FromSsize_t(done);
}
