/* Finds and checks TFRecord frames, in bytes that are not trusted. */
#include "bytes.h"

/* False unless a whole frame starts here, with a length that passes its CRC. */
static inline bool take_frame(Span *in, Span *payload) {
    if (span_size(*in) < FRAME_HEADER + FRAME_FOOTER) return false;
    uint64_t length = load64(in->at);
    if (length > span_size(*in) - FRAME_HEADER - FRAME_FOOTER) return false;
    if (masked_crc32c(in->at, 8) != load32(in->at + 8)) return false;
    *payload = (Span){in->at + FRAME_HEADER, in->at + FRAME_HEADER + length};
    in->at = payload->end + FRAME_FOOTER;
    return true;
}

static inline bool is_damaged(Span payload) {
    return masked_crc32c(payload.at, span_size(payload)) != load32(payload.end);
}

static bool walk_frames(Span data, bool check_payloads, Buffer *offsets, Buffer *damaged) {
    Span in = data, payload;
    for (uint64_t number = 0;; number++) {
        uint64_t offset = (uint64_t)(in.at - data.at);
        if (!append(offsets, &offset, 8)) return false;
        if (!take_frame(&in, &payload)) return true;
        if (check_payloads && is_damaged(payload) && !append(damaged, &number, 8)) return false;
    }
}

EXPORTED(only_payload, args) {
    VIEW data = {0};
    int check;
    if (!PyArg_ParseTuple(args, "y*p", &data, &check)) return NULL;
    Span in = span_of(&data), payload;
    if (!take_frame(&in, &payload) || in.at != in.end || (check && is_damaged(payload))) Py_RETURN_NONE;
    return text_or_bytes(payload, false);
}

EXPORTED(find_frames, args) {
    VIEW data = {0};
    int check_payloads, done;
    if (!PyArg_ParseTuple(args, "y*p", &data, &check_payloads)) return NULL;
    SCOPED(free_buffer) Buffer offsets = {0}, damaged = {0};
    WITHOUT_GIL(done = walk_frames(span_of(&data), check_payloads, &offsets, &damaged));
    return done ? Py_BuildValue("NN", as_bytes(&offsets), as_bytes(&damaged)) : PyErr_NoMemory();
}
