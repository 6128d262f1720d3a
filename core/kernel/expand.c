/* Copies scattered records into one run: as they are, or from their compact form back to frames. */
#include "entries.h"
#include "wire.h"

/* Bounds are checked after so many states, so buffers need room to spare. */
enum { UNCHECKED = 64, REACH = UNCHECKED * SHORT_REACH };

typedef struct {
    const Head *heads;
    size_t count;
    uint32_t signature;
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

/* Goes on until `out` is full, and notes where each record ends. Gives their count, or -1. */
static Py_ssize_t expand(const Columns *columns, const Py_buffer *source, const uint8_t *starts,
                         const uint8_t *sizes, size_t count, const Py_buffer *out, uint8_t *ends) {
    const uint8_t *data = source->buf;
    uint64_t available = (uint64_t)source->len, used = 0;
    size_t i = 0;
    for (; i < count; i++) {
        uint64_t start = load64(starts + 8 * i), size = load64(sizes + 8 * i);
        if (start > available || size > available - start || size < COMPACT_HEADER) return -1;
        if (i + AHEAD < count) prefetch_record(data, starts, sizes, i + AHEAD);
        Span record = {data + start, data + start + size};
        uint64_t framed = (uint64_t)load32(record.at) + FRAME_HEADER + FRAME_FOOTER;
        if (used + framed + REACH > (uint64_t)out->len) break;
        uint8_t *to = (uint8_t *)out->buf + used;
        if (load32(record.at + 4)) {
            bool has_room = available - start - size >= REACH;
            if (!(has_room ? put_record : put_padded_record)(columns, record, to)) return -1;
        } else {
            if (size != framed) return -1;
            memcpy(to, record.at, (size_t)size);
        }
        store64(ends + 8 * i, used += framed);
    }
    return (Py_ssize_t)i;
}

static bool read_heads(PyObject *keys, Head *heads, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const char *key;
        Py_ssize_t size;
        int kind;
        PyObject *pair = PyList_GetItem(keys, (Py_ssize_t)i);
        if (!pair || !PyArg_ParseTuple(pair, "y#i", &key, &size, &kind)) return false;
        make_head(&heads[i], (const uint8_t *)key, (size_t)size, kind);
    }
    return true;
}

EXPORTED(expand, args) {
    PyObject *keys;
    Columns columns;
    Py_buffer source, starts, sizes, out, ends;
    if (!PyArg_ParseTuple(args, "O!Iy*y*y*w*w*", &PyList_Type, &keys, &columns.signature, &source, &starts,
                          &sizes, &out, &ends)) {
        return NULL;
    }
    columns.count = (size_t)PyList_Size(keys);
    Head *heads = calloc(columns.count + 1, sizeof *heads);
    columns.heads = heads;
    Py_ssize_t done = -1;
    if (!heads) {
        PyErr_NoMemory();
    } else if (read_heads(keys, heads, columns.count)) {
        Py_BEGIN_ALLOW_THREADS
        if (starts.len == sizes.len && starts.len <= ends.len) {
            done = expand(&columns, &source, starts.buf, sizes.buf, (size_t)starts.len / 8, &out, ends.buf);
        }
        Py_END_ALLOW_THREADS
        if (done < 0) PyErr_SetString(PyExc_ValueError, "a record does not fit its buffer or its columns");
    }
    free(heads);
    RELEASE(&source, &starts, &sizes, &out, &ends);
    return done < 0 ? NULL : PyLong_FromSsize_t(done);
}

static bool gather(const Py_buffer *source, const uint8_t *starts, const uint8_t *sizes, size_t count,
                   const Py_buffer *out) {
    const uint8_t *data = source->buf;
    uint64_t available = (uint64_t)source->len, room = (uint64_t)out->len;
    for (size_t i = 0; i < count; i++) {
        uint64_t start = load64(starts + 8 * i), size = load64(sizes + 8 * i);
        if (start > available || size > available - start || size > room) return false;
        room -= size;
    }
    uint8_t *to = out->buf;
    for (size_t i = 0; i < count; i++) {
        size_t size = (size_t)load64(sizes + 8 * i);
        if (i + AHEAD < count) prefetch_record(data, starts, sizes, i + AHEAD);
        memcpy(to, data + load64(starts + 8 * i), size);
        to += size;
    }
    return true;
}

EXPORTED(gather, args) {
    Py_buffer source, starts, sizes, out;
    if (!PyArg_ParseTuple(args, "y*y*y*w*", &source, &starts, &sizes, &out)) return NULL;
    bool done;
    Py_BEGIN_ALLOW_THREADS
    done = starts.len == sizes.len && gather(&source, starts.buf, sizes.buf, (size_t)starts.len / 8, &out);
    Py_END_ALLOW_THREADS
    RELEASE(&source, &starts, &sizes, &out);
    return none_if(done, "a record lies outside its buffer");
}
