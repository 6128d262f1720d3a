/* CRC-32C, and finding TFRecord frames by it in bytes that are not trusted. */
#include "bytes.h"

/* The processor has an instruction for it on x86-64 and ARM64. Elsewhere a table serves. */
#if defined(__x86_64__)
#include <nmmintrin.h>
#define STEP8(crc, word) (uint32_t) _mm_crc32_u64(crc, word)
#define STEP1(crc, byte) _mm_crc32_u8(crc, byte)
#define HARDWARE_TARGET __attribute__((target("sse4.2")))
static bool has_hardware(void) { return __builtin_cpu_supports("sse4.2"); }

#elif defined(__aarch64__) && (defined(__ARM_FEATURE_CRC32) || defined(__linux__))
#include <arm_acle.h>
#define STEP8(crc, word) __crc32cd(crc, word)
#define STEP1(crc, byte) __crc32cb(crc, byte)
#ifdef __ARM_FEATURE_CRC32
#define HARDWARE_TARGET
static bool has_hardware(void) { return true; }
#else
#include <sys/auxv.h>
#define HARDWARE_TARGET __attribute__((target("+crc")))
static bool has_hardware(void) { return getauxval(AT_HWCAP) & HWCAP_CRC32; }
#endif
#endif

enum { BLOCK = 64 };

static uint32_t table[256];
static uint32_t past_a_block[4][256]; /* What a block of zeros makes of each byte of a CRC. */

static uint32_t portable(const uint8_t *data, size_t size) {
    uint32_t crc = ~0u;
    while (size--) crc = table[(crc ^ *data++) & 0xff] ^ crc >> 8;
    return ~crc;
}

#ifdef HARDWARE_TARGET
/* Each step waits for the one before, so blocks start from zero and are joined afterwards. */
HARDWARE_TARGET static uint32_t hardware(const uint8_t *data, size_t size) {
    uint32_t crc = ~0u;
    for (; size >= BLOCK; data += BLOCK, size -= BLOCK) {
        uint32_t block = 0;
        for (int i = 0; i < BLOCK; i += 8) block = STEP8(block, load64(data + i));
        for (int i = 0; i < 4; i++) block ^= past_a_block[i][crc >> 8 * i & 0xff];
        crc = block;
    }
    for (; size >= 8; data += 8, size -= 8) crc = STEP8(crc, load64(data));
    while (size--) crc = STEP1(crc, *data++);
    return ~crc;
}
#endif

static uint32_t (*fastest)(const uint8_t *, size_t) = portable;

void crc32c_init(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78 : 0);
        table[byte] = crc;
    }
    for (uint32_t i = 0; i < 4 * 256; i++) {
        uint32_t crc = i % 256 << i / 256 * 8;
        for (int zeros = 0; zeros < BLOCK; zeros++) crc = table[crc & 0xff] ^ crc >> 8;
        past_a_block[i / 256][i % 256] = crc;
    }
#ifdef HARDWARE_TARGET
    if (has_hardware()) fastest = hardware;
#endif
}

static uint32_t masked(uint32_t crc) { return (crc >> 15 | crc << 17) + 0xa282ead8; }

uint32_t masked_crc32c(const uint8_t *data, size_t size) { return masked(fastest(data, size)); }

EXPORTED(masked_crc, args) {
    VIEW data = {0};
    int use_table = 0;
    if (!PyArg_ParseTuple(args, "y*|p", &data, &use_table)) return NULL;
    return PyLong_FromUnsignedLong(masked((use_table ? portable : fastest)(data.buf, (size_t)data.len)));
}

/* Goes on while a whole frame follows, with a length that passes its CRC. False if memory ran out. */
static bool walk_frames(Span data, bool check_payloads, Buffer *offsets, Buffer *damaged) {
    for (uint64_t number = 0, offset = 0; append(offsets, &offset, 8); number++) {
        size_t left = span_size(data) - offset;
        if (left < FRAME_BYTES) return true;
        const uint8_t *frame = data.at + offset, *payload = frame + FRAME_HEADER;
        uint64_t length = load64(frame);
        if (length > left - FRAME_BYTES || masked_crc32c(frame, 8) != load32(frame + 8)) return true;
        bool is_damaged = check_payloads && masked_crc32c(payload, length) != load32(payload + length);
        if (is_damaged && !append(damaged, &number, 8)) break;
        offset += FRAME_BYTES + length;
    }
    return false;
}

EXPORTED(find_frames, args) {
    VIEW data = {0};
    int check_payloads;
    if (!PyArg_ParseTuple(args, "y*p", &data, &check_payloads)) return NULL;
    SCOPED(free_buffer) Buffer offsets = {0}, damaged = {0};
    /* Random access checks one record at a time, which is quicker than handing the GIL over. */
    PyThreadState *thread = data.len > 1 << 16 ? PyEval_SaveThread() : NULL;
    bool done = walk_frames(span_of(&data), check_payloads, &offsets, &damaged);
    if (thread) PyEval_RestoreThread(thread);
    return done ? Py_BuildValue("NN", as_bytes(&offsets), as_bytes(&damaged)) : PyErr_NoMemory();
}
