/* Reads lines of JSON into Arrow's buffers, and stops at the first line that is in any way unusual.
 *
 * Each path of keys is a node, with one slot for each row, or for each item of the nearest list around
 * it. A node has a track for each sort of value that it was seen with, which is null in the other slots.
 */
#include "names.h"
#include "numbers.h"

enum { FLAG, REAL, INTEGRAL, LIST, STRING, SORTS }; /* As in sources/formats/jsonl.py. */
enum { NONE = -1, MOST_NODES = 1 << 18, OVERRUN = 4 };

typedef struct {
    Buffer valid, values, text; /* A list's and a string's values are where each ends, after a first 0. */
    size_t length, count;       /* The slots that are filled in, and those of them that are not null. */
    uint32_t end;
} Track;

typedef struct Node {
    Name name; /* Its key, in the scope of its parent. */
    Track *tracks[SORTS];
    struct Node *first, *follower; /* Guesses: the key that starts its objects, and the one after its own. */
    struct Node *items;
    struct Node *owner;  /* The root or the items that count its slots. Those are their own owners. */
    size_t slots, width; /* Of an owner: its slots, and the tracks that have as many. */
    size_t filled;       /* One more than the last slot that it was given. */
    PyObject *children;  /* Borrowed from its description, once that is made. */
    int sorts;
    bool has_objects, is_plain; /* A plain key is written with no escape. */
} Node;

typedef struct {
    const uint8_t *at, *end; /* Within one line. */
    Names nodes;
    Buffer key, lines;
    size_t cells, most_cells;
    int most_depth;
} Scanner;

static inline bool set_bit(Buffer *bits, size_t index, bool value) {
    if (index / 8 >= bits->size && !pad(bits, index / 8 + 64)) return false;
    bits->data[index / 8] |= (uint8_t)(value << index % 8);
    return true;
}

/* ---- Nodes ---- */

static bool add_width(Scanner *s, Node *owner) {
    owner->width++;
    return (s->cells += owner->slots) <= OVERRUN * s->most_cells;
}

/* The root, and the items of a list, have no key. They go by a name that is not UTF-8, and so is no key. */
static Node *add_node(Scanner *s, Node *parent, const Span *key) {
    Span name = key ? *key : span_at("\xFF", 1);
    Node *node = s->nodes.count < MOST_NODES ? add_name(&s->nodes, parent, name, sizeof *node) : NULL;
    if (!node) return NULL;
    node->owner = key ? parent->owner : node, node->is_plain = true;
    for (; name.at < name.end; name.at++) node->is_plain &= *name.at >= 0x20 && !strchr("\"\\", *name.at);
    return !parent || add_width(s, node->owner) ? node : NULL;
}

static inline bool add_slot(Scanner *s, Node *owner) {
    owner->slots++;
    return (s->cells += owner->width) <= OVERRUN * s->most_cells;
}

/* ---- Tracks ---- */

/* Makes the slots before this one null, and room for one more value. */
static inline bool fill_to(Track *track, int sort, size_t slot) {
    size_t gap = slot - track->length;
    track->length = slot;
    if (sort == FLAG) return true;
    if (!reserve(&track->values, 8 * gap + 8)) return false;
    if (sort == REAL || sort == INTEGRAL) return pad(&track->values, 8 * slot);
    for (; gap; gap--, track->values.size += 4) store32(track->values.data + track->values.size, track->end);
    return true;
}

static Track *add_track(Scanner *s, Node *node, int sort) {
    if (node->sorts++ && !add_width(s, node->owner)) return NULL; /* Its first was counted with the node. */
    Track *track = node->tracks[sort] = calloc(1, sizeof(Track));
    return track && (sort < LIST || pad(&track->values, 4)) ? track : NULL;
}

static inline Track *start_value(Scanner *s, Node *node, int sort) {
    Track *track = node->tracks[sort] ? node->tracks[sort] : add_track(s, node, sort);
    size_t slot = node->owner->slots - 1;
    if (!track || !fill_to(track, sort, slot) || !set_bit(&track->valid, slot, true)) return NULL;
    track->length++, track->count++;
    return track;
}

static inline bool put_word(Scanner *s, Node *node, int sort, uint64_t word) {
    Track *track = start_value(s, node, sort);
    if (track) store64(track->values.data + track->values.size, word), track->values.size += 8;
    return track != NULL;
}

static inline bool put_real(Scanner *s, Node *node, double value) {
    return put_word(s, node, REAL, load64(&value));
}

static inline bool put_flag(Scanner *s, Node *node, bool value) {
    Track *track = start_value(s, node, FLAG);
    return track && set_bit(&track->values, track->length - 1, value);
}

static inline bool put_end(Track *track, size_t end) {
    store32(track->values.data + track->values.size, track->end = (uint32_t)end);
    track->values.size += 4;
    return true;
}

/* ---- Text ---- */

/* The next byte that is not a space, or NONE at the end of the line. */
static inline int peek(Scanner *s) {
    for (; s->at < s->end; s->at++) {
        if (*s->at > ' ' || (*s->at != ' ' && *s->at != '\t' && *s->at != '\r')) return *s->at;
    }
    return NONE;
}

static inline bool take(Scanner *s, int byte) { return peek(s) == byte && ++s->at; }

static inline bool take_word(Scanner *s, const char *word) {
    return starts_with(s->at, s->end, word) && (s->at += strlen(word));
}

static int take_code_unit(Scanner *s) {
    if (s->end - s->at < 6 || !take_word(s, "\\u")) return NONE;
    int unit = 0;
    for (int i = 0; i < 4; i++) {
        int byte = *s->at++, letter = (byte | 32) - 'a';
        if (!is_digit(byte) && (letter < 0 || letter > 5)) return NONE;
        unit = 16 * unit + (is_digit(byte) ? byte - '0' : 10 + letter);
    }
    return unit;
}

static bool take_escape(Scanner *s, Buffer *out) {
    static const char written[] = "\"\\/bfnrt", meant[] = "\"\\/\b\f\n\r\t";
    const char *found = s->end - s->at < 2 ? NULL : memchr(written, s->at[1], sizeof written - 1);
    if (found) return s->at += 2, append(out, meant + (found - written), 1);
    int code = take_code_unit(s);
    if (code >= 0xD800 && code < 0xE000) {
        int low = take_code_unit(s);
        if (code >= 0xDC00 || low < 0xDC00 || low >= 0xE000) return false;
        code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
    }
    if (code == NONE) return false;
    size_t size = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    uint8_t bytes[4];
    for (size_t i = size - 1; i > 0; i--, code >>= 6) bytes[i] = (uint8_t)(0x80 | (code & 0x3F));
    bytes[0] = (uint8_t)(size == 1 ? code : (0xF00 >> size) | code);
    return append(out, bytes, size);
}

/* From after the opening quote. `out` has memory afterwards, even if the string is empty. */
static inline bool take_string(Scanner *s, Buffer *out) {
    const uint64_t ones = 0x0101010101010101;
    for (;;) {
        if (!reserve(out, 8)) return false;
        if (s->end - s->at >= 8) { /* The lowest byte that is flagged is the first that is not plain. */
            uint64_t word = load64(s->at);
            uint64_t odd = (word | (word - 0x20 * ones) | ((word ^ '"' * ones) - ones) |
                            ((word ^ '\\' * ones) - ones)) & 0x80 * ones;
            size_t plain = odd ? lowest_bit(odd) / 8 : 8;
            store64(out->data + out->size, word);
            out->size += plain, s->at += plain;
            if (!odd) continue;
        }
        if (s->at == s->end || *s->at < 0x20) return false;
        if (*s->at == '"') return s->at++, true;
        if (*s->at == '\\') {
            if (!take_escape(s, out)) return false;
            continue;
        }
        size_t size = *s->at < 0x80 ? 1 : character_size(s->at, s->end);
        if (!size || !append(out, s->at, size)) return false;
        s->at += size;
    }
}

/* ---- Values ---- */

static inline bool skip_digits(Scanner *s) {
    const uint8_t *start = s->at;
    while (s->at < s->end && is_digit(*s->at)) s->at++;
    return s->at > start;
}

static bool take_real(Scanner *s, Node *node, const uint8_t *start) {
    if (*s->at == '.' && (s->at++, !skip_digits(s))) return false;
    if (s->at < s->end && (*s->at | 32) == 'e') {
        s->at++;
        s->at += s->at < s->end && (*s->at == '+' || *s->at == '-');
        if (!skip_digits(s)) return false;
    }
    Number number;
    size_t size = (size_t)(s->at - start);
    bool is_plain = s->end - start >= PLAIN_DECIMAL_REACH && read_plain_decimal(start, size, '.', &number);
    if (!is_plain && !(read_number(start, s->at, (Marks){'.', 0}, &number) & FINITE)) return false;
    double value = to_double(&number);
    return !isinf(value) && put_real(s, node, number.negative ? -value : value);
}

static inline bool take_number(Scanner *s, Node *node) {
    const uint8_t *start = s->at, *first = start + (*start == '-'), *at = first;
    uint64_t size = 0;
    for (; at < s->end && is_digit(*at); at++) size = 10 * size + (uint64_t)(*at - '0');
    s->at = at;
    if (at == first) {
        return take_word(s, "Infinity") && put_real(s, node, first > start ? -INFINITY : INFINITY);
    }
    if (*first == '0' && at - first > 1) return false;
    if (at < s->end && (*at == '.' || (*at | 32) == 'e')) return take_real(s, node, start);
    if (at - first > MANTISSA_DIGITS || size > (uint64_t)INT64_MAX + (first > start)) return false;
    return put_word(s, node, INTEGRAL, first > start ? 0 - size : size);
}

static bool take_object(Scanner *s, Node *node, int depth);
static bool take_list(Scanner *s, Node *node, int depth);

static inline bool take_value(Scanner *s, Node *node, int depth) {
    Track *track;
    switch (peek(s)) {
    case NONE: return false;
    case '"':
        s->at++;
        return (track = start_value(s, node, STRING)) && take_string(s, &track->text) &&
               put_end(track, track->text.size);
    case '{': return take_object(s, node, depth);
    case '[': return take_list(s, node, depth);
    case 'n': return take_word(s, "null");
    case 't': return take_word(s, "true") && put_flag(s, node, true);
    case 'f': return take_word(s, "false") && put_flag(s, node, false);
    case 'N': return take_word(s, "NaN") && put_real(s, node, NAN);
    default: return take_number(s, node);
    }
}

static bool take_list(Scanner *s, Node *node, int depth) {
    Track *track = depth > s->most_depth ? NULL : start_value(s, node, LIST);
    if (!track || (!node->items && !(node->items = add_node(s, node, NULL)))) return false;
    s->at++;
    if (!take(s, ']')) {
        do {
            if (!add_slot(s, node->items) || !take_value(s, node->items, depth + 1)) return false;
        } while (take(s, ','));
        if (!take(s, ']')) return false;
    }
    return put_end(track, node->items->slots);
}

/* From after the opening quote. Most objects have the keys of the one before, so a guess spares the hash. */
static inline Node *take_key(Scanner *s, Node *parent, Node *guess) {
    size_t size = guess && guess->is_plain ? span_size(guess->name.text) : SIZE_MAX, same = 0;
    if (size < (size_t)(s->end - s->at) && s->at[size] == '"') {
        while (same < size && s->at[same] == guess->name.text.at[same]) same++;
        if (same == size) return s->at += size + 1, guess;
    }
    s->key.size = 0;
    if (!take_string(s, &s->key)) return NULL;
    Span key = span_at(s->key.data, s->key.size);
    Node *known = find_name(&s->nodes, parent, key, key.end);
    return known ? known : add_node(s, parent, &key);
}

static bool take_object(Scanner *s, Node *node, int depth) {
    if (depth > s->most_depth) return false;
    node->has_objects = true, s->at++;
    if (take(s, '}')) return true;
    Node **guess = &node->first;
    do {
        Node *child = *guess = take(s, '"') ? take_key(s, node, *guess) : NULL;
        if (!child) return false;
        if (child->filled == child->owner->slots) return false; /* The same key twice. */
        child->filled = child->owner->slots;
        if (!take(s, ':') || !take_value(s, child, depth + 1)) return false;
        guess = &child->follower;
    } while (take(s, ','));
    return take(s, '}');
}

/* Reads on from `*done`, counting `*lines`. False leaves both at a line that it cannot vouch for. */
static bool take_lines(Scanner *s, Span data, size_t *done, int64_t *lines) {
    Node *root = add_node(s, NULL, NULL);
    if (!root) return false;
    root->has_objects = true;
    for (; *done < span_size(data) && s->cells < s->most_cells; ++*lines) {
        s->at = data.at + *done;
        const uint8_t *line_end = memchr(s->at, '\n', (size_t)(data.end - s->at));
        s->end = line_end ? line_end : data.end;
        if (peek(s) != NONE) {
            if (*s->at != '{' || !add_slot(s, root) || !take_object(s, root, 0)) return false;
            if (peek(s) != NONE || !append(&s->lines, lines, 8)) return false;
        }
        *done = (size_t)(s->end - data.at) + (line_end != NULL);
    }
    return true;
}

/* ---- To Python ---- */

static void free_tracks(Node *node) {
    for (Track **track = node->tracks; track < node->tracks + SORTS; *track++ = NULL) {
        if (*track) free((*track)->valid.data), free((*track)->values.data), free((*track)->text.data);
        free(*track);
    }
}

static void free_scanner(Scanner *s) {
    for (size_t i = 0; i < s->nodes.count; i++) free_tracks(name_at(&s->nodes, i));
    free_names(&s->nodes), free(s->key.data), free(s->lines.data);
}

static PyObject *describe_track(Track *track, int sort, size_t slots) {
    size_t bits = (slots + 7) / 8;
    if (!fill_to(track, sort, slots) || !pad(&track->valid, bits)) return PyErr_NoMemory();
    if (sort == FLAG && !pad(&track->values, bits)) return PyErr_NoMemory();
    return Py_BuildValue("inNNN", sort, slots - track->count, as_bytes(&track->valid),
                         as_bytes(&track->values), as_bytes(&track->text));
}

static PyObject *describe_node(Node *node) {
    REFERENCE *tracks = PyList_New(0);
    for (int sort = 0; sort < SORTS; sort++) {
        Track *track = node->tracks[sort];
        if (track && !add_to(tracks, describe_track(track, sort, node->owner->slots))) return NULL;
    }
    free_tracks(node); /* At once, so that no more than one node is in memory twice. */
    return Py_BuildValue("z#(nNON)", node->owner == node ? NULL : node->name.text.at,
                         span_size(node->name.text), node->owner->slots, PyBool_FromLong(node->has_objects),
                         tracks, node->children = PyList_New(0));
}

EXPORTED(scan_json, args) {
    VIEW data = {0};
    SCOPED(free_scanner) Scanner s = {0};
    if (!PyArg_ParseTuple(args, "y*in", &data, &s.most_depth, &s.most_cells)) return NULL;
    if (data.len > INT32_MAX || s.most_depth > 256 || s.most_cells < 1 || s.most_cells > 1 << 28)
        return refuse("the data, the depth or the count of cells is out of range");
    size_t done = 0;
    int64_t lines = 0;
    bool is_usual;
    WITHOUT_GIL(is_usual = take_lines(&s, span_of(&data), &done, &lines));
    REFERENCE *root = PyList_New(0);
    for (size_t i = 0; is_usual && i < s.nodes.count; i++) { /* Parents come before their children. */
        Node *node = name_at(&s.nodes, i);
        const Node *parent = node->name.scope;
        if (!add_to(parent ? parent->children : root, describe_node(node))) return NULL;
    }
    return Py_BuildValue("nLNO", done, (long long)lines, as_bytes(&s.lines), root);
}
